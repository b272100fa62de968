"""A batch that was fixed at export can get any size, if each row keeps its own result."""
