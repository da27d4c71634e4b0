"""`generate`: its arguments and its results."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from layers._core import check_integers
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._errors import InputError
from zoo._generation.cache import Cache
from zoo._generation.sampling import Sampling
from zoo._generation.spread import answers
from zoo._generation.stops import Stops
from zoo._generation.stream import Request, check_length
from zoo._models.model import Model, as_model

Prompt = Tensor | Sequence[Tensor | Sequence[int]]


def generate(
    model: Model | nn.Module,
    params: Mapping[str, Tensor],
    prompt: Prompt,
    max_new_tokens: int = 20,
    *,
    stop: int | str | Collection[int | str] = (),
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    compile: bool | Literal["trace"] = True,
    min_p: float | None = None,
    repetition_penalty: float = 1.0,
    tokenizer: Tokenizer | None = None,
    samples: int = 1,
    return_logprobs: bool = False,
    cache: Cache | None = None,
    cache_bytes: int | None = None,
    mesh: Any = None,
) -> Any:
    """Continue each prompt: greedily, or with a `temperature`, by sampling from `seed`.

    A tensor [B, T] gives [B * samples, T + max_new_tokens], in which a row that has stopped repeats its last token. A
    list of prompts of any lengths gives a list of tensors, each ending where it stopped.

    Args:
        stop: the ids that end a row, such as `tokenizer.eos_id`. With a `tokenizer`, also texts: a row ends with the
            token that completes one.
        top_k, top_p, min_p: sample among the k likeliest tokens, then among the fewest that hold p of the probability,
            then among those that are at least min_p times as likely as the likeliest.
        repetition_penalty: divides the positive logits, and multiplies the negative ones, of the tokens in the row.
        compile: as for `train_step`. The step compiles once for each number of rows and size of cache. On a GPU, True
            also replays it as a CUDA graph.
        samples: so many rows for each prompt, in turn. The prompt is read once.
        return_logprobs: also return each row's new tokens' log-probabilities under the model, before any temperature
            or penalty: a list of tensors, or for a tensor [B * samples, max_new_tokens], with 0 after a stop.
        cache: what the last call left, such as a conversation so far.
        cache_bytes: the most that a device's cache may take. Prompts for which that has no room wait until others
            stop. By default, half of what the weights leave of a GPU.
        mesh: splits the rows over "data", and each row's cache over "seq" and "heads". Every rank gets all results.

    >>> model = Model(preset("tiny"))
    >>> generate(model, model.init(), torch.tensor([[1, 2, 3]]), max_new_tokens=4, compile=False).shape
    torch.Size([1, 7])
    """
    _check_count(max_new_tokens, "max_new_tokens", 0)
    _check_count(samples, "samples", 1)
    _check_count(1 if cache_bytes is None else cache_bytes, "cache_bytes", 1)
    check_seed(seed, "seed")
    if samples > 1 and not temperature:
        raise InputError("Greedy samples would all be the same. Give a temperature too, such as 1.0.")
    if not isinstance(cache, Cache | None):
        raise InputError(f"cache must be a zoo.Cache(), got {cache!r}.")
    model, rows, stops = as_model(model), _rows(prompt), _stops(stop, tokenizer)
    sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty)
    check_length(model, max(map(len, rows)), max_new_tokens)
    request = Request(max_new_tokens, sampling, stops, seed, compile, return_logprobs, cache_bytes=cache_bytes)
    found = answers(model, params, [row.tolist() for row in rows], samples, request, cache, mesh)

    results, logprobs, is_tensor = [], [], isinstance(prompt, Tensor)
    dtype = torch.float64 if model._dtype(dict(params)) == torch.float64 else torch.float32
    for number, (new, scores) in enumerate(found):
        row, missing = rows[number // samples], (max_new_tokens - len(new)) * is_tensor
        results.append(torch.cat([row, row.new_tensor(new + new[-1:] * missing)]))
        if return_logprobs:
            logprobs.append(row.new_tensor(scores + [0.0] * missing, dtype=dtype))
    join = torch.stack if is_tensor else list
    return (join(results), join(logprobs)) if return_logprobs else join(results)


def _check_count(value: Any, name: str, least: int) -> None:
    if not isinstance(value, int) or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, got {value!r}.")


def _rows(prompt: Prompt) -> list[Tensor]:
    rows = [] if any(isinstance(row, str) for row in prompt) else [torch.as_tensor(row) for row in prompt]
    if not rows or any(row.dim() != 1 or not len(row) for row in rows):
        raise InputError(
            "prompt must be token ids [B, T], or a list of lists of ids, with at least one id in each row."
        )
    for row in rows:
        check_integers(row, "prompt")
    return [row.long() for row in rows]


def _stops(stop: Any, tokenizer: Tokenizer | None) -> Stops:
    given = stop.tolist() if isinstance(stop, Tensor) else stop
    given = given if isinstance(given, Collection) and not isinstance(given, str) else [given]
    texts = [x for x in given if isinstance(x, str) and x and tokenizer is not None]
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        raise InputError(
            f"tokenizer must be a zoo.Tokenizer, as from zoo.load_tokenizer, got {type(tokenizer).__name__}."
        )
    try:
        return Stops({operator.index(x) for x in given if x not in texts}, texts, tokenizer)
    except TypeError:
        raise InputError(
            f"stop must be token ids, such as [tokenizer.eos_id], or with tokenizer= also texts, got {stop!r}."
        ) from None


def check_seed(seed: Any, name: str) -> None:
    if not isinstance(seed, int):
        raise InputError(f"{name} must be a whole number, got {seed!r}.")
    if not -(2**63) <= seed < 2**64:  # what torch's generators take
        raise InputError(f"{name} is {seed}, beyond the limit of 64 bits. Choose a smaller one.")
