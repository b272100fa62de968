"""Naming, configuring and running passes."""
