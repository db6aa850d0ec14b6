"""Reports: from stored runs to learning curves, tables and aggregates.

`report.py` drives the other modules, in this order. `runs.py` reads each run's settings, and `curves.py` one metric of
each. `results.py` groups the curves by task and method. `published` matches published scores to the tasks, and
`statistics.py` computes intervals and aggregates. `tables.py` and `figures.py` render what they found.
"""
