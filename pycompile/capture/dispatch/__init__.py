"""What runs on each call of a compiled function. A warm start imports this, and not the interpreter."""
