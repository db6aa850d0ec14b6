"""Spaces to arrays and back, and envpool and Python envs as one batched env. Nothing here is public."""
