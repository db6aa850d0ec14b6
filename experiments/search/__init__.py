"""Finding good settings: trials that train stage by stage, and the methods that choose them."""
