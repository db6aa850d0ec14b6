"""The backend for envs written in Python, which step in the trainer's process or in worker processes."""
