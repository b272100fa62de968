"""Comparing inner values, to decide where the outputs cannot, and to locate a fault."""
