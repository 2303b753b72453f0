"""The product: `addmm` checks a call, `route` chooses its path, and each path has a module."""
