"""From Flax modules to the parts of a model: their weights, their names and their checks."""
