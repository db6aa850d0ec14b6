"""TEMPORARY."""

from oribi.envs.lookup import import_user_module

__all__ = ["import_user_module"]
