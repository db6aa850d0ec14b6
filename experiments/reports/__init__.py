"""From stored runs to curves, tables and aggregates."""
