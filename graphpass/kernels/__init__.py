"""From a fusion group to a loop, from the loop to C, and from C to a custom-op library."""
