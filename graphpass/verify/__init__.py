"""Finding out whether two models compute the same, and where they start to differ."""
