"""Training on JAX envs, with acting and learning in one compiled program.

`rounds.py` is that program as a pure function, `program.py` puts it on the devices, and `loop.py` drives it.
"""
