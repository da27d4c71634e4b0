"""`zoo generate`: continue a text, printing it as it comes."""

import itertools
from dataclasses import dataclass
from typing import Literal

import torch

import zoo
from zoo._errors import InputError
from zoo._generation.generate import check_positions, stream
from zoo._generation.sampling import Sampling


@dataclass(frozen=True)
class Settings:
    """Continue a text, until the end-of-text token or --max-new-tokens."""

    model: str
    """A checkpoint's folder, or its name on the Hugging Face Hub."""
    prompt: str
    """The text to continue."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""
    max_new_tokens: int = 100
    """The most tokens to add."""
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: float | None = None
    """Sample among the fewest tokens that hold this much of the probability."""
    seed: int = 0
    """For sampling."""
    device: Literal["cpu", "cuda"] | None = None
    """By default the GPU where there is one."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """Of the weights. By default bfloat16 on a GPU, and float32 on a CPU."""
    compile: bool = True
    """Compile the decode step."""


def run(settings: Settings) -> None:
    sampling = Sampling(settings.temperature, settings.top_k, settings.top_p)
    if not settings.prompt or settings.max_new_tokens < 0:
        raise InputError("--prompt must not be empty, and --max-new-tokens must be 0 or more.")
    tokenizer = zoo.load_tokenizer(settings.model, revision=settings.revision)
    device = settings.device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype = getattr(torch, settings.dtype or ("bfloat16" if device == "cuda" else "float32"))
    model, params = zoo.load(settings.model, device=device, dtype=dtype, revision=settings.revision)
    ids, stop = tokenizer.encode(settings.prompt), [tokenizer.eos_id]
    check_positions(model, len(ids), settings.max_new_tokens)
    steps = stream(model, params, [torch.tensor(ids)], stop, sampling, settings.seed, settings.compile)
    print(settings.prompt, end="", flush=True)
    shown = text = tokenizer.decode(ids)
    for token in map(int, itertools.islice(steps, settings.max_new_tokens)):
        if token not in stop:
            ids.append(token)
            text = tokenizer.decode(ids)
        if not text.endswith("\ufffd"):  # the rest of a character is still to come
            print(text[len(shown) :], end="", flush=True)
            shown = text
    print(text[len(shown) :])
