"""What is counted and timed while a run trains."""
