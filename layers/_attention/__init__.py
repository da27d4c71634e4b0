"""Attention: the entry point, its derivative rules and its kernels."""
