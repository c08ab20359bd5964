"""The host's instruction set, the C++ toolchain, and the loading of kernels."""
