"""Several tasks side by side, for one policy."""
