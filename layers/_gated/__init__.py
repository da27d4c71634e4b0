"""The products of a gated MLP with its activation fused in, which `jit` uses on a Hopper GPU."""
