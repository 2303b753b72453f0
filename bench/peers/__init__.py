"""The other ways to do our work."""
