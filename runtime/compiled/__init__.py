"""Training on envs that are pure functions: acting and learning in one compiled loop."""
