"""From unrolls to batches."""
