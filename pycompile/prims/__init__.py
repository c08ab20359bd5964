"""The primitive operators, and the decompositions of ATen into them."""
