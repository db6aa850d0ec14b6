"""From parameters to actions and trajectories."""
