"""The public functions, each of which puts the layers below to one use."""
