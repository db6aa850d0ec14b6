"""From unrolls to batches, inside compiled code."""
