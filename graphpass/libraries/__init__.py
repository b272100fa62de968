"""Kernel libraries as files: their names, what they hold, and which may be loaded."""
