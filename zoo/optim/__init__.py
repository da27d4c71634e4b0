"""Optimizers as pairs of pure functions. See docs/optimizers.md."""

from zoo.optim._adamw import adamw
from zoo.optim._base import Optimizer, apply_updates, chain
from zoo.optim._clip import clip_by_global_norm, global_norm
from zoo.optim._muon import muon
from zoo.optim._partition import partition
from zoo.optim._schedules import warmup_cosine, warmup_stable_decay
from zoo.optim._sgd import sgd

__all__ = [
    "Optimizer",
    "adamw",
    "apply_updates",
    "chain",
    "clip_by_global_norm",
    "global_norm",
    "muon",
    "partition",
    "sgd",
    "warmup_cosine",
    "warmup_stable_decay",
]
