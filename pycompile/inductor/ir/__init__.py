"""The loop representation: buffers, loop nests, scalar expressions and layouts."""
