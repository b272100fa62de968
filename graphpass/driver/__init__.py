"""The machinery behind the public functions: settings, files, and the order of the work."""
