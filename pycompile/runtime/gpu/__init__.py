"""CUDA, CUDA graphs, and the launching of Triton kernels."""
