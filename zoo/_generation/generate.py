"""Choosing tokens until every row has stopped."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

import parallel
from layers._masks.segments import check_integers
from zoo._errors import InputError
from zoo._generation.sampling import Sampling
from zoo._generation.session import Session
from zoo._models.model import Model, as_model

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
        compile: as for `train_step`. The step compiles once for each batch size and doubling of the length. On a
            GPU, True also replays it as a CUDA graph.

    >>> model = Model(preset("tiny"))
    >>> generate(model, model.init(), torch.tensor([[1, 2, 3]]), max_new_tokens=4, compile=False).shape
    torch.Size([1, 7])
    """
    if not isinstance(max_new_tokens, int) or max_new_tokens < 0:
        raise InputError(f"max_new_tokens must be a whole number of at least 0, got {max_new_tokens!r}.")
    rows = _rows(prompt)
    steps = stream(as_model(model), params, rows, stop, Sampling(temperature, top_k, top_p), seed, compile)
    columns = [
        ids.tolist() for ids in list(itertools.islice(steps, max_new_tokens))
    ]  # no wait for the device in between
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
    params = parallel.gather(dict(params))
    session = Session(model, params, rows, compile)
    logits, device = session.first_logits, session.first_logits.device
    stop_ids = torch.tensor(list(stop), dtype=torch.int64, device=device)
    generator = torch.Generator(device).manual_seed(seed)
    tokens = sampling.choose(logits, generator)
    while True:
        yield tokens
        stopped = torch.isin(tokens, stop_ids) if stop else None
        if stopped is not None and stopped.all():
            return
        chosen = sampling.choose(session.advance(tokens), generator)
        tokens = chosen if stopped is None else torch.where(stopped, tokens, chosen)
