"""The norms of examples' gradients, and differentially private training."""
