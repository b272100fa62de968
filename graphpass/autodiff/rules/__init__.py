"""The gradient of each op."""
