"""The passes that drop work whose results nobody reads, and the analysis that finds it."""
