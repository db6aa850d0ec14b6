"""gymnasium's vector API, on which envpool's pools, ale-py's and any other batched simulator meet Oribi."""
