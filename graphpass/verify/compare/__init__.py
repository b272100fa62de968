"""Comparing results: the tolerance, the noise, and what counts as evidence."""
