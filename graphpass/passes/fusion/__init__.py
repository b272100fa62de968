"""The passes that form fusion groups and take a kernel from each."""
