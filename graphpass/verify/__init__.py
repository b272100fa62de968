"""Checking a model's numerics against the original's."""
