"""Where reports go: the terminal, the run's folder and Weights & Biases."""
