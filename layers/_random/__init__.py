"""Random numbers from a seed, and dropout."""
