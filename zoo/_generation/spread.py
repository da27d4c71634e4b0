"""Generating for all prompts of a call, on one device or on a mesh."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

import parallel
from parallel._internal import AXES, Channel, agree, as_mesh
from zoo._errors import InputError
from zoo._generation.cache import Cache
from zoo._generation.stream import Request, stream
from zoo._models.model import Model

Answer = tuple[list[int], list[float]]  # the new ids, and their log-probabilities if the request asks for them


def answers(
    model: Model,
    params: Mapping[str, Tensor],
    prompts: Sequence[list[int]],
    samples: int,
    request: Request,
    cache: Cache | None = None,
    mesh: Any = None,
    on_answer: Callable[[], Any] = lambda: None,
) -> list[Answer]:
    """Each prompt's samples in turn, on every rank. Ranks along "data" take a share each, and meet only at the end."""
    mesh = None if mesh is None else as_mesh(mesh)
    if unused := [name for name, size in (mesh.shape if mesh else {}).items() if name not in AXES and size > 1]:
        raise InputError(f"Generation uses the axes {', '.join(map(repr, AXES))}, so {unused[0]!r} would idle.")
    mesh = mesh if mesh and mesh._groups else None  # simulated ranks share one device, and so one cache
    shares, shares_of_ranks, total = 1, [0], len(prompts) * samples
    if mesh is not None:
        digest = hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:16]
        agree(mesh, {"the prompts' hash": digest, "samples": samples} | vars(request) | {"ends": None})
        shares, shares_of_ranks = mesh.shape.get("data", 1), _along_data(mesh)
    own = shares_of_ranks[mesh.rank if mesh else 0]
    numbers = range(total * own // shares, total * (own + 1) // shares)
    request = replace(request, seed=(request.seed + own * 0x9E3779B97F4A7C15) % 2**64)  # unlike any seed nearby

    found: list[Answer] = [([], []) for _ in numbers]
    if request.most and not numbers:
        parallel.gather(dict(params))  # as the other ranks are about to
    with (channel := Channel(mesh, "generation")).patiently():
        for token in stream(model, params, [prompts[n // samples] for n in numbers], request, cache, mesh):
            found[token.prompt][0].append(token.id)
            found[token.prompt][1].extend([token.logprob] * request.logprobs)
            if token.is_last:
                on_answer()
    if mesh is None:
        return found
    of_ranks = channel.exchange(found)
    return [tuple(answer) for share in range(shares) for answer in of_ranks[shares_of_ranks.index(share)]]


def _along_data(mesh: parallel.Mesh) -> list[int]:
    """Each rank's place. The last axis varies fastest."""
    places = [0]
    for name, size in mesh.shape.items():
        places = [place + i * (name == "data") for place in places for i in range(size)]
    return places
