"""Generating inputs that a model accepts, and that show what it computes."""
