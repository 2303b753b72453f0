"""The product: its checks, its autograd, and the forms of its gradient."""
