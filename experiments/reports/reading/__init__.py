"""From the files in run folders to curves. It imports and runs nothing that they name."""
