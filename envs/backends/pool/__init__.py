"""envpool's envs, which step in C++ threads."""
