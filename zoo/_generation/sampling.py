"""From logits to the next token."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from zoo._errors import InputError

_RUN = 256  # most vocabularies are a multiple of it, and so need no padded copy
_COLDEST = 1e-30  # a lower temperature would draw the same tokens, but the logits could overflow


@dataclass(frozen=True)
class Sampling:
    """As in transformers, the penalty applies first, and then the others in this order."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be 0 (greedy) or positive, got {self.temperature}.")
        if self.top_k is not None and not (isinstance(self.top_k, int) and self.top_k >= 1):
            raise InputError(f"top_k must be a whole number of at least 1, got {self.top_k}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, got {self.top_p}.")
        if self.min_p is not None and not 0 <= self.min_p <= 1:
            raise InputError(f"min_p must be from 0 to 1, got {self.min_p}.")
        if not 0 < self.repetition_penalty < math.inf:
            raise InputError(f"repetition_penalty must be positive, and 1 is none. Got {self.repetition_penalty}.")
        if not self.temperature and (self.top_k or self.top_p or self.min_p):
            raise InputError(
                "top_k, top_p and min_p have no effect on greedy decoding. Give a temperature too, such as 1.0."
            )

    def candidates(self, vocabulary: int) -> int:
        """How many random numbers a row takes."""
        return min(self.top_k or vocabulary, vocabulary) if self.temperature else 0

    def choose(self, logits: Tensor, noise: Tensor, seen: Tensor | None = None) -> Tensor:
        """logits [B, vocab] -> ids [B]. `seen` [B, vocab] marks the tokens of each row so far.

        Of p / noise, with exponential noise [B, candidates], each is the largest with probability p. Drawing the noise
        apart leaves nothing here that a CUDA graph could not hold.
        """
        if seen is not None:
            penalty = self.repetition_penalty
            logits = torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)
        if not self.temperature:
            return _argmax(logits)
        ids = None
        if self.top_k or self.top_p:
            logits, ids = logits.topk(noise.shape[-1])
        p = (logits / max(self.temperature, _COLDEST)).softmax(-1)
        if self.top_p:  # nucleus sampling: the fewest tokens whose probabilities reach top_p
            p = p.masked_fill(p.cumsum(-1) - p >= self.top_p, 0)
        if self.min_p:
            p = p.masked_fill(p < self.min_p * p.amax(-1, keepdim=True), 0)
        best = _argmax(p / noise)
        return best if ids is None else ids.gather(-1, best[:, None])[:, 0]


def _argmax(x: Tensor) -> Tensor:
    """[B, n] -> [B], in two stages. In one, a GPU gives each row to a single multiprocessor."""
    x = F.pad(x, (0, spare), value=-math.inf) if (spare := -x.shape[1] % _RUN) else x
    tops, places = x.unflatten(1, (-1, _RUN)).max(2)
    run = tops.argmax(1)
    return places.gather(1, run[:, None])[:, 0].add(run, alpha=_RUN)
