"""Cores, memory, devices and hosts, and how a run is spread over them."""
