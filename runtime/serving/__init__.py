"""Acting after training, or beside it: saved policies and evaluation."""
