"""Python envs, stepped in this process or in worker processes."""
