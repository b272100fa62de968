"""This package differentiates a model in reverse mode, and splits it into forward and backward."""
