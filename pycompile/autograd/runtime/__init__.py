"""What runs around a compiled graph on each call. A warm start imports this, and not the passes."""
