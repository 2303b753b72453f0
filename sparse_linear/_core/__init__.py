"""The kernels of each device, their arguments, and the table of weights in training."""
