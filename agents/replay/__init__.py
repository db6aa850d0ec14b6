"""Prioritised replay of sequences, in host memory."""
