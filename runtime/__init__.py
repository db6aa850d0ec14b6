"""Actors, the learner, what flows between them, devices and hosts. Nothing here is public."""
