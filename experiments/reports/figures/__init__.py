"""The files of a report."""

import contextlib
import os

# As it is imported, Matplotlib reads the working directory's matplotlibrc, and evaluates parts of it as Python.
# That directory may hold a stranger's runs.
with contextlib.chdir(os.path.dirname(__file__)) if os.path.exists("matplotlibrc") else contextlib.nullcontext():
    import matplotlib  # noqa: F401
