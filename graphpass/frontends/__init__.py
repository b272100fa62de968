"""What is done to a model between reading it and optimizing it."""
