"""The kinds of batched env."""
