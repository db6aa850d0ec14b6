"""TEMPORARY."""

from oribi.envs.wrappers import innermost, layers

__all__ = ["innermost", "layers"]
