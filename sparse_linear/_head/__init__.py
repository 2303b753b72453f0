"""What an output layer computes without holding all of its logits: losses, and the largest few."""
