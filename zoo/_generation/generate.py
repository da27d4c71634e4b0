"""The decoding loop."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import layers
import parallel
from layers import Context, Logits
from layers._masks.segments import check_integers
from layers._nn.weights import Params
from zoo._errors import InputError
from zoo._generation.cache import Cache, CachedContext, with_cache, with_room
from zoo._generation.sampling import Sampling
from zoo._models.model import Model, as_model

_SHORTEST_CACHE = 128  # each doubling from here compiles the decode step once more

Prompt = Tensor | Sequence[Tensor | Sequence[int]]


def generate(
    model: Model | nn.Module,
    params: Mapping[str, Tensor],
    prompt: Prompt,
    max_new_tokens: int = 20,
    *,
    stop: Collection[int] = (),
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    compile: bool | Literal["trace"] = True,
) -> Any:
    """Continue each prompt: greedily, or with a `temperature`, by sampling from `seed`.

    A tensor [B, T] gives [B, T + max_new_tokens], in which a row that has stopped repeats its stop token. A list of
    prompts of any lengths gives a list of tensors, each ending at its stop token.

    Args:
        stop: the ids that end a row, such as `[tokenizer.eos_id]`.
        top_k, top_p: sample among the k likeliest tokens, and then among the fewest that hold p of the probability.
        compile: as for `train_step`. The step compiles once for each batch size and doubling of the length.

    >>> model = Model(preset("tiny"))
    >>> generate(model, model.init(), torch.tensor([[1, 2, 3]]), max_new_tokens=4, compile=False).shape
    torch.Size([1, 7])
    """
    if not isinstance(max_new_tokens, int) or max_new_tokens < 0:
        raise InputError(f"max_new_tokens must be a whole number of at least 0, got {max_new_tokens!r}.")
    rows = _rows(prompt)
    steps = stream(as_model(model), params, rows, stop, Sampling(temperature, top_k, top_p), seed, compile)
    columns = [ids.tolist() for ids in itertools.islice(steps, max_new_tokens)]
    if isinstance(prompt, Tensor):
        columns += columns[-1:] * (max_new_tokens - len(columns))
    results = []
    for number, row in enumerate(rows):
        new = [column[number] for column in columns]
        if not isinstance(prompt, Tensor):
            new = new[: next((i + 1 for i, token in enumerate(new) if token in stop), None)]
        results.append(torch.cat([row, row.new_tensor(new)]))
    return torch.stack(results) if isinstance(prompt, Tensor) else results


def _rows(prompt: Prompt) -> list[Tensor]:
    rows = [] if isinstance(prompt, str) else [torch.as_tensor(row) for row in prompt]
    if not rows or any(row.dim() != 1 or not len(row) for row in rows):
        raise InputError(
            "prompt must be token ids [B, T], or a list of lists of ids, with at least one id in each row."
        )
    for row in rows:
        check_integers(row, "prompt")
    return [row.long() for row in rows]


@torch.no_grad()
def stream(
    model: Model,
    params: Mapping[str, Tensor],
    rows: Sequence[Tensor],
    stop: Collection[int],
    sampling: Sampling,
    seed: int,
    compile: bool | str,
) -> Iterator[Tensor]:
    """The next ids [B], until every row has stopped."""
    step = _decode_step(compile)
    params = parallel.gather(dict(params))
    device = next(iter(params.values())).device
    length = max(map(len, rows))
    tokens = torch.stack([F.pad(row.to(device), (length - len(row), 0)) for row in rows])
    segments = torch.stack([F.pad(torch.zeros_like(row), (length - len(row), 0), value=-1) for row in rows]).to(device)
    stop_ids = torch.tensor(list(stop), dtype=torch.int64, device=device)
    generator = torch.Generator(device).manual_seed(seed)
    stopped = torch.zeros(len(rows), dtype=torch.bool, device=device)

    logits, cache = _forward(model, params, tokens, segments, None)  # once, so not worth a compilation
    while True:
        tokens = torch.where(stopped, tokens[:, -1], sampling.choose(logits, generator))[:, None]
        yield tokens[:, 0]
        stopped = torch.isin(tokens[:, 0], stop_ids)
        if stop and stopped.all():
            return
        length += 1
        if length > segments.shape[1]:
            room = max(_SHORTEST_CACHE, 1 << (length - 1).bit_length())
            cache, segments = with_room(cache, room), F.pad(segments, (room - segments.shape[1], 0), value=-1)
        segments = F.pad(segments[:, 1:], (0, 1))
        logits, cache = step(model, params, tokens, segments, cache)


def _forward(
    model: Model, params: Params, tokens: Tensor, segments: Tensor, past: Cache | None
) -> tuple[Tensor, Cache]:
    """The logits [B, vocab] after tokens [B, T], which are the last of the positions in segments [B, S]."""
    context = CachedContext.of_last(tokens.shape[1], Context.create(segments, segments, dtype=model._dtype(params)))
    output, cache = with_cache(layers.apply, (model._module, params, tokens, context), {}, past)
    last = replace(output, hidden=output.hidden[:, -1]).dense() if isinstance(output, Logits) else output[:, -1]
    return last, cache


@functools.cache
def _decode_step(compile: bool | str) -> Callable[..., tuple[Tensor, Cache]]:
    """Shared by all calls, so that a second prompt compiles nothing."""
    if compile not in (True, False, "trace"):
        raise InputError(f'compile must be True, False or "trace", got {compile!r}.')
    return parallel.jit(_forward, inductor=compile is True) if compile else _forward
