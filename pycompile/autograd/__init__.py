"""From torch calls to functional ATen graphs, and their execution under autograd."""
