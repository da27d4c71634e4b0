"""Continuous batching: choosing tokens until every prompt has stopped, with waiting ones taking the rows that have."""

import itertools
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import parallel
from layers._core import check_params
from zoo._errors import InputError
from zoo._generation.cache import Cache, ropes_by_length
from zoo._generation.sampling import Sampling
from zoo._generation.session import Compile, Session, capacity_for, is_constant
from zoo._models.decoder import Decoder
from zoo._models.model import Model

_AHEAD = 4096  # new tokens that a GPU's cache has room for from the start; more may never come


@dataclass(frozen=True)
class Request:
    """All of a call but the model and the prompts."""

    most: int  # new tokens
    sampling: Sampling
    ends: Callable[[list[int], int], bool]  # whether a row ends with these ids, of which so many are its prompt
    seed: int = 0
    compile: Compile = True
    logprobs: bool = False
    rows: int | None = None  # at most so many at a time
    cache_bytes: int | None = None


class Token(NamedTuple):
    prompt: int
    id: int
    logprob: float  # if the request asks for them
    is_last: bool


def check_length(model: Model, prompt: int, new: int) -> None:
    """Refuse early. A lookup past the last position would fail late, and on a GPU ruin the CUDA context."""
    if not isinstance(model._module, Decoder):
        return
    config = model.config
    limit = config.max_length
    if config.learned_positions and prompt + new - 1 > limit:  # the last token is chosen, and never read
        fix = f"Ask for at most {limit + 1 - prompt}." if prompt <= limit else "Shorten the prompt."
        raise InputError(
            f"This model has learned positions for {limit} tokens, too few for a prompt of {prompt} and {new} new "
            f"ones. {fix}"
        )
    ropes = [rope for rope in config._ropes() if rope]
    reach = [rope.factor * rope.original_length for rope in ropes if rope.scaling in ("dynamic", "yarn")]
    if ropes and prompt > (limit := int(max([limit, *reach]))):
        warnings.warn(
            f"A prompt of {prompt:,} tokens is beyond this model's context of {limit:,}, so what follows may be poor. "
            "Shorten it, or extend the context.",
            stacklevel=3,
        )


@torch.no_grad()
def stream(
    model: Model,
    params: Mapping[str, Tensor],
    prompts: Sequence[list[int]],
    request: Request,
    cache: Cache | None = None,
    mesh: parallel.Mesh | None = None,
) -> Iterator[Token]:
    """Each new token, as it comes. The ranks of a `mesh` that share "data" must all run this, on the same prompts."""
    if not (request.most and prompts):
        return
    check_params(model._module, params)
    lengths, together = set(map(len, prompts)), not is_constant(model) and _stay_in_order(prompts, request, mesh)
    how = request.compile, len(prompts) * together, mesh
    session = cache._open(model, dict(params), *how) if cache else Session(model, parallel.gather(dict(params)), *how)
    keeps, cache = cache is not None and len(prompts) == 1, cache or Cache()
    (held, count), cache._held = cache._held, ((), 0)
    longest = max(lengths) + request.most - 1  # the last token is never read
    if longest > session.longest:
        raise InputError(
            f"This model's score_mod reads a tensor with {session.longest} positions, too few for a prompt of "
            f"{max(lengths)} and {request.most} new tokens. Ask for fewer, or make that tensor longer."
        )
    rows = max(_rows_that_fit(session, len(prompts), longest, request), len(prompts) * together)

    def capacity(length: int) -> int:
        """On a CPU a step reads spare slots too. Growing takes both sizes, so under a limit it never grows."""
        ahead = math.inf if request.cache_bytes else max(_AHEAD, length // 4) if session.device.type == "cuda" else 1
        return capacity_for(int(min(length + ahead, longest)))

    wanted = capacity(max(lengths))
    too_large = request.cache_bytes and rows * session.pools.bytes_of_row(session.capacity) > request.cache_bytes
    if session.rows != rows or too_large or (session.capacity < wanted and not (keeps and count)):
        session.allocate(rows, wanted)
        count = 0
    elif session.capacity < wanted:
        session.grow(wanted)
    session.begin(request.sampling, request.logprobs, request.seed)

    # LongRoPE turns every key otherwise once a row outgrows the original context, so the row is then read again.
    turns = {rope.original_length + 1 for rope in ropes_by_length(model) if rope.scaling == "longrope"}
    waiting, free = deque(range(len(prompts))), list(range(rows))
    running: dict[int, tuple[int, list[int]]] = {}  # row -> the number of its prompt, and its ids so far
    while waiting or running:
        if admitted := _admitted(prompts, waiting, free, rows):
            running |= {row: (number, list(prompts[number])) for row, number in admitted.items()}
            if keeps:
                cache._read(session, prompts[0], held[:count], longest)
            else:
                session.read({row: prompts[number] for row, number in admitted.items()})

        chosen = session.choose()
        spent = {row for row, (number, ids) in running.items() if len(ids) + 1 == len(prompts[number]) + request.most}
        for row in spent:
            session.free(row)
        if going := [len(ids) for row, (_, ids) in running.items() if row not in spent]:
            if max(going) == session.capacity:
                session.grow(capacity(max(going)))
            session.advance()  # the device is busy with this while the host looks at the tokens, so it never waits

        (tokens, scores), found, turning = chosen(), [], False
        for row, (number, ids) in list(running.items()):
            if math.isnan(scores[row]) or (request.sampling.temperature and math.isinf(scores[row])):
                cache._session = None  # on a CPU, a NaN in an unused slot would spoil later calls
                raise InputError(
                    "The model's logits are NaN or infinite. Check that its weights are finite, and fit their dtype."
                )
            ids.append(int(tokens[row]))
            is_last = row in spent or request.ends(ids, len(prompts[number]))
            found.append(Token(number, ids[-1], scores[row], is_last))
            turning |= len(ids) in turns
            if is_last:
                session.free(row)
                free.append(row)
                del running[row]
        if again := {row: ids for row, (_, ids) in running.items() if len(ids) in turns}:
            stand_ins = dict.fromkeys(range(rows * together), next(iter(again.values())))  # for rows that have stopped
            session.read(stand_ins | again)
            for row in free:
                session.free(row)
        if turning:
            cache._mark = 0, {}
        if keeps and (again or not turning):
            cache._held = ids, len(ids) - len(spent)
        yield from found
        if waiting or running:  # if the next step is interrupted, nothing is known
            cache._held = (), 0


def _stay_in_order(prompts: Sequence[list[int]], request: Request, mesh: parallel.Mesh | None) -> bool:
    """Whether every pass can hold all prompts of the call, each in the row of its number."""
    is_whole = mesh is None or mesh.shape.get("data", 1) == 1
    all_fit = request.rows is request.cache_bytes is None or len(prompts) == 1
    has_samples = len(set(map(id, prompts))) < len(prompts)  # they share a list, and one reading
    return is_whole and all_fit and not has_samples and len(set(map(len, prompts))) == 1


def _rows_that_fit(session: Session, prompts: int, longest: int, request: Request) -> int:
    each, limit = session.pools.bytes_of_row(capacity_for(longest)), request.cache_bytes
    if limit is not None and each > limit:
        raise InputError(
            f"One row of {longest:,} tokens takes {each:,} bytes of cache, more than cache_bytes={limit:,}. "
            'Raise that, ask for fewer tokens, or split the cache over the "seq" axis of a mesh.'
        )
    if limit is None and session.device.type == "cuda":  # not by what is free, or a seed's samples would depend on that
        weights = sum(x.nbytes for x in session.params.values())
        limit = (torch.cuda.get_device_properties(session.device).total_memory - weights) // 2
    return min(prompts, request.rows or prompts, max(limit // each, 1) if limit and each else prompts)


def _admitted(prompts: Sequence[list[int]], waiting: deque[int], free: list[int], rows: int) -> dict[int, int]:
    """Moves prompts into free rows. Reading holds up all rows, so it waits until it can fill a quarter of them."""
    taken: dict[int, int] = {}
    if len(free) < min(len(waiting), rows // 4):
        return taken
    while waiting and free:
        alike = itertools.takewhile(lambda number: prompts[number] == prompts[waiting[0]], waiting)
        count = len(list(itertools.islice(alike, rows)))
        if count > len(free):  # a prompt's samples start together, since they share its reading
            break
        taken |= {free.pop(0): waiting.popleft() for _ in range(count)}
    return taken
