"""Integer algebra for sizes and indices, and the decisions taken about it."""
