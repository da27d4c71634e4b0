"""Random numbers as pure functions of a seed, which is an int64 tensor [] or a whole number.

They are the same eagerly, compiled and under every transform, and on any device. Seeds [...] give a draw for each.
"""

from layers._random.draws import bernoulli, fold_in, normal, split, uniform

__all__ = ["bernoulli", "fold_in", "normal", "split", "uniform"]
