"""From primitives to loops, fused kernels, and the plan that runs them."""
