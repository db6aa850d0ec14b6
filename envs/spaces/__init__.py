"""From an env's spaces and values to arrays, and back."""
