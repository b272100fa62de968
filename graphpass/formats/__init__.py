"""This package loads and saves models."""
