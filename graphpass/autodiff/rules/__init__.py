"""These rules give the gradient of each op."""
