"""Exporting a policy as one file that runs without Oribi.

`export.py` has `oribi.export` and the check that a file must pass. `program.py` traces the policy and writes it in each
format. `wrappers.py` finds out whether an env's wrappers do something that the file would leave out.
"""
