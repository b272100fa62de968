"""Sound symbolic shapes: what is true of a value in every run that succeeds."""
