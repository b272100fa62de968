"""The graph passes, one to a file."""
