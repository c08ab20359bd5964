"""Kernels for the CPU: C++ with explicit vectors."""
