"""Reverse-mode differentiation: a rule for each op, and the sweep that applies them."""
