"""The allocator's settings under the names that the benchmarks use."""

from oribi.experiments.cli import keep_freed_memory
from oribi.experiments.cli import tune_allocator as tune_for_env

__all__ = ["keep_freed_memory", "tune_for_env"]
