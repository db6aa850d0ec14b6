"""The processes that commands start."""
