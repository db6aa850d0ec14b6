"""`oribi bench`: what this machine can do, and whether its devices agree."""
