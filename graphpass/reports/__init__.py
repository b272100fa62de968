"""Results as files for people and programs. Names from a model stay plain text in each."""
