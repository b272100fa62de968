"""This package holds what is done to a model between reading it and optimizing it."""
