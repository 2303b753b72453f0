"""A Flower app whose clients upload only the rows of the first layer that changed."""
