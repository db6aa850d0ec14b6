"""A run's folder, in the format that docs/runs.md describes."""
