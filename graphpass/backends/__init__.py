"""The back ends, which decide what gets a kernel on their hardware, and build the kernels."""
