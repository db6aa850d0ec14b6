"""Whole games played by a policy, and videos of them."""
