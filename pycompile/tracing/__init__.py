"""Data-less stand-in tensors, and the shape rules that let torch compute with them."""
