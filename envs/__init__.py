"""Every kind of env behind one interface, `BatchedEnv`. Nothing here is public.

`lookup.py` turns what the user names into an `EnvSource`, which opens batches of envs (`batched.py`). The backends are
`envpool.py`, `python/` and `jax/`, and `multitask.py` combines them. `encoder.py` reads the steps of all envs that are
not written in JAX, with the help of `spaces.py`, `masks.py` and `actions.py`.
"""
