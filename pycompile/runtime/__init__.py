"""The machine, the C++ toolchain, the cache of built kernels, and the loading of plans."""
