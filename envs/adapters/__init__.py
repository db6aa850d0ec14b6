"""From an object that a user's code has made, on whichever API, to rows of a batch."""
