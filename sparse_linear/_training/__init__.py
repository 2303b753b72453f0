"""One weight in training."""
