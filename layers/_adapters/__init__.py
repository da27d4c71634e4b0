"""An adapter's two products with its layer's cotangent in one pass over it, which `jit` uses on a Hopper GPU."""
