"""Envs that are written in JAX. Only the files that step them import it."""
