"""Sets up the calls of `csrc/templates`: products, convolutions and attention on the CPU."""
