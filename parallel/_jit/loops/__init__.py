"""Loops under `jit`, each run by the host around its compiled body: a `scan`, and a sum over parts."""
