"""One run from start to end: setting up, resuming, saving and stopping."""
