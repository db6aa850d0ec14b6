"""Prioritised replay of sequences."""
