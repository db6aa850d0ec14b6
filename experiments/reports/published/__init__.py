"""Scores that others have published."""
