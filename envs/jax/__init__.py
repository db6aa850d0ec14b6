"""The backend for envs written in JAX. `env.py` and `source.py` do not import JAX until an env is made."""
