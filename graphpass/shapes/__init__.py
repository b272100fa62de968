"""This package derives symbolic shapes that are true of a value in every run that succeeds."""
