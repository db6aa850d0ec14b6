"""A policy's evaluation episodes, and videos of them."""
