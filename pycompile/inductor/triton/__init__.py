"""Kernels in Triton, from the same loop bodies as the C++ ones."""
