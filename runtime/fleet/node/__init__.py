"""What runs on an actor's node, and what travels there and back."""
