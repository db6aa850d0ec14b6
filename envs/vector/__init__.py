"""Envs on gymnasium's vector API: its own vector envs, envpool's pools, ale-py's, and any other batched simulator."""
