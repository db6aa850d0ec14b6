"""Checkpoints: saving a run as it goes, and resuming from one."""
