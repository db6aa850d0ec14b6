"""Another path to three functions of run_folder.py."""

from oribi.experiments.storage.run_folder import add_call, add_settings, read_changes

__all__ = ["add_call", "add_settings", "read_changes"]
