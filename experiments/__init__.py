"""Presets, training, evaluation, stored runs and the command line. What is public is exported by `oribi`."""
