"""What settings.json records of a run's settings, code and env."""
