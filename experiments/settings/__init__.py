"""The settings of a run, and how flags, files, a stored run and a preset combine into them."""
