"""Rows in the middle of decoding: their cache, and the step that extends it.

A step reads and writes the same tensors each time, as a CUDA graph must, and nothing in it waits for the device.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

import parallel
from layers._core import Params, at_least_float32, autocast_state
from layers._core import expert_ops as experts
from parallel._internal import as_own_rank, captured
from zoo._errors import InputError
from zoo._generation.context import CachedContext, ChunkContext, Entries, PackedContext, forward
from zoo._generation.passes import packs, padded_groups
from zoo._generation.pools import Pools
from zoo._generation.sampling import Sampling
from zoo._generation.stripes import Stripe
from zoo._generation.trial import Trial, trial
from zoo._models.model import Model

Compile = bool | Literal["trace"]

_SHORTEST_CACHE = 128
_CHUNK = 8192  # tokens of prompts that are read at a time
_EXAMPLES: weakref.WeakKeyDictionary[nn.Module, dict[Any, Trial]] = weakref.WeakKeyDictionary()


def is_constant(model: Model) -> bool:
    """Whether it has no code or tensors of the user's."""
    return getattr(model._module, "_is_constant", False)


def capacity_for(length: int) -> int:
    """Each capacity compiles the step once. They double up to 8,192, and from there each doubling has four."""
    unit = max(1 << (length - 1).bit_length(), _SHORTEST_CACHE)
    unit = unit if unit <= 8192 else unit // 8
    return -(-length // unit) * unit


class Session:
    """`allocate` rows, `read` prompts into them, and then `choose` and `advance` in turn.

    With `together`, that many rows are always read at once, since a user's module may hold a tensor for each.
    """

    def __init__(
        self, model: Model, params: Params, compile: Compile, together: int = 0, mesh: parallel.Mesh | None = None
    ) -> None:
        self.model, self.params, self._step, self._together = model, params, _decode_step(compile), together
        self.device, self._mesh, self._stripe = next(iter(params.values())).device, mesh, Stripe()
        if mesh is not None and (axes := tuple(name for name, n in mesh.shape.items() if name != "data" and n > 1)):
            with self._in_mesh():
                self._stripe = Stripe(axes, parallel.axis_size(axes), int(parallel.axis_index(axes)))
        self._replays = compile is True and self.device.type == "cuda" and self._stripe.ranks == 1
        self._graphs: dict[str, Callable[[], None]] = {}
        self.logits, example, self.longest, is_relative = self._example()
        self.pools, self.rows, self.capacity = Pools(example, self._stripe), 0, 0
        # A packed row would leave only its last prompt's state, and a user's code may count places in it.
        self._packs = is_constant(model) and is_relative and not self.pools.has_states and self._stripe.ranks == 1

    def _example(self) -> Trial:
        """One token shows what the model keeps, and so how many rows fit. The zoo's own decoder is asked only once."""
        model, dtype = self.model, self.model._dtype(self.params)
        known = _EXAMPLES.setdefault(model._module, {}) if is_constant(model) else {}
        key = dtype, tuple((name, x.dtype) for name, x in self.params.items()), autocast_state(), self.device
        if key not in known:
            known[key] = trial(model, self.params, self._together)
        return known[key]

    def allocate(self, rows: int, capacity: int) -> None:
        zeros = functools.partial(torch.zeros, device=self.device)
        self.pools.allocate(rows, capacity, self.device)
        self.rows, self.capacity, self._entries, self._graphs = rows, capacity, self.pools.entries(), {}
        self.logits = zeros(rows, self.logits.shape[1], dtype=at_least_float32(self.logits.dtype))
        self.tokens = zeros(rows, dtype=torch.int64)
        self._cursors = zeros(2, rows, dtype=torch.int64)  # each row's next position, and 1 if the row is in use
        self._chosen = zeros(2, rows, dtype=torch.float64)  # ids and their scores, to cross to the host as one
        self._on_host = torch.zeros(2, rows, dtype=torch.float64, device="cpu", pin_memory=self.device.type == "cuda")
        self._how: Any = None

    def grow(self, capacity: int) -> None:
        self._entries = []
        self.pools.grow(capacity)
        self.capacity, self._entries = capacity, self.pools.entries()
        self._graphs.pop("advance", None)

    def use(self, params: Params, keep_graph: bool) -> None:
        """Other weights of the same shapes. A graph holds their addresses."""
        if not keep_graph or any(x.data_ptr() != self.params[name].data_ptr() for name, x in params.items()):
            self._graphs.pop("advance", None)
        self.params = params

    def begin(self, sampling: Sampling, logprobs: bool, seed: int) -> None:
        """Free every row, and say how to choose from now on."""
        self._cursors.zero_()
        self._generator = torch.Generator(self.device).manual_seed(seed)
        if self._how != (sampling, logprobs):
            self._how = sampling, logprobs
            self._noise = self.logits.new_empty(self.rows, sampling.candidates(self.logits.shape[1]))
            self._seen = None if sampling.repetition_penalty == 1 else torch.zeros_like(self.logits, dtype=torch.bool)
            self._graphs.pop("choose", None)

    def read(self, prompts: Mapping[int, Sequence[int]], start: int = 0, end: int | None = None) -> None:
        """Prefill: put a prompt into each of these rows. A lone prompt may be read from `start` to `end`.

        It runs eagerly, so no length compiles anything. Equal prompts are read once.
        """
        rows_of: dict[tuple[int, ...], list[int]] = {}
        for row, ids in prompts.items():
            rows_of.setdefault(tuple(ids), []).append(row)
        lengths = {rows[0]: len(ids) for ids, rows in rows_of.items()}
        groups = packs(lengths, _CHUNK) if self._packs else padded_groups(lengths, _CHUNK, self.device)
        for group in [list(prompts)] if self._together else groups:
            if self._packs and len(group) > 1:
                self._read_packed(group, [prompts[row] for row in group])
            else:
                self._read_group(group, [prompts[row] for row in group], start, end)
        for source, *rows in () if self._together else rows_of.values():
            self.pools.copy_row(source, rows)
            for row in rows:
                self.logits[row] = self.logits[source]
        for ids, rows in rows_of.items():
            index = self._on_device(ids) if self._seen is not None else None
            for row in rows:
                self._cursors[0, row].fill_(len(ids))
                self._cursors[1, row].fill_(1)
                if self._seen is not None and index is not None:
                    self._seen[row].zero_().index_fill_(0, index, True)

    def _on_device(self, values: Sequence[Any]) -> Tensor:
        """Through pinned memory the copy does not wait for the passes before, so the host runs ahead of the GPU."""
        on_host = torch.tensor(values, device="cpu", pin_memory=self.device.type == "cuda")
        return on_host.to(self.device, non_blocking=True)

    def _read_packed(self, group: list[int], prompts: list[Sequence[int]]) -> None:
        tokens = self._on_device([list(itertools.chain(*prompts))])
        rows, sizes = self._on_device([group, list(map(len, prompts))])
        ends, places = sizes.cumsum(0), torch.arange(tokens.shape[1], device=self.device)[None]
        segments = torch.searchsorted(ends, places, right=True)
        positions, lengths = places - (ends - sizes)[segments], sizes[segments]
        context = PackedContext.over(segments, positions, lengths, ends - 1, self.model._dtype(self.params))
        logits, new = forward(self.model, self.params, tokens, context, None)
        self.pools.store_packed(new, rows[segments[0]], positions[0], lengths[0])
        self.logits.index_copy_(0, rows, logits.to(self.logits.dtype))

    def _read_group(self, group: list[int], prompts: list[Sequence[int]], start: int, end: int | None) -> None:
        """A group that takes several chunks has consecutive rows, and no padding."""
        longest, size = max(map(len, prompts)), max(_CHUNK // len(group), 1)
        table = [
            [row, len(ids), *[ids[0]] * (longest - len(ids)), *ids[start:]]
            for row, ids in zip(group, prompts, strict=True)
        ]
        given = self._on_device(table)
        rows, lengths, tokens = given[:, 0].contiguous(), given[:, 1:2], given[:, 2:][:, : (end or longest) - start]
        dtype, own = self.model._dtype(self.params), slice(group[0], group[-1] + 1)
        for at, chunk in zip(itertools.count(start, size), tokens.split(size, 1)):
            first = lengths + (at - longest)
            context = ChunkContext.at(first, at, chunk.shape[1], lengths, dtype, self._stripe)
            with self._in_mesh():
                past = self.pools.entries(own) if at else None
                logits, new = forward(self.model, self.params, chunk.contiguous(), context, past)
            self.pools.store_chunk(new, rows, first[:, 0])
            self.logits.index_copy_(0, rows, logits.to(self.logits.dtype))
            del logits, new

    def free(self, row: int) -> None:
        """It goes on at position 0, where its attention costs nothing."""
        self._cursors[:, row].zero_()

    def choose(self) -> Callable[[], list[list[float]]]:
        """Starts to choose `tokens` from `logits`. Call the result for their ids and scores, which waits for no more.

        A score is the token's log-probability if `begin` asked for it, and is not finite if the largest logit is not.
        """
        if self._noise.numel():
            self._noise.exponential_(generator=self._generator)
        self._run("choose", self._choose)
        self._on_host.copy_(self._chosen, non_blocking=True)
        arrived = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None

        def result() -> list[list[float]]:
            if arrived is not None:
                arrived.synchronize()
            return self._on_host.tolist()

        return result

    def _choose(self) -> None:
        (sampling, logprobs), stripe = self._how, self._stripe
        tokens = sampling.choose(self.logits, self._noise, self._seen)
        if stripe.ranks > 1:  # their rounding may differ, and they must stay in step
            with self._in_mesh():
                tokens = parallel.all_gather(tokens, stripe.axes)[0]
        if self._seen is not None:
            self._seen.scatter_(1, tokens[:, None], True)
        self.tokens.copy_(tokens)
        self._chosen[0] = tokens
        if sampling.temperature and not logprobs:  # a greedy choice is a NaN if there is one, but a draw need not be
            self._chosen[1] = self.logits.amax(-1)
        else:
            scores = self.logits.log_softmax(-1) if logprobs else self.logits
            self._chosen[1] = scores.gather(1, tokens[:, None])[:, 0]

    def advance(self) -> None:
        """Read `tokens`, for the next `logits`. Every row must be shorter than `capacity`."""
        self._run("advance", self._advance)

    def _advance(self) -> None:
        positions, in_use = self._cursors
        with self._in_mesh():
            logits, new = self._step(self.model, self.params, self.tokens, positions, self._entries, self._stripe)
        self.pools.store_step(new, positions)
        self.logits.copy_(logits)
        positions += in_use

    def _run(self, name: str, f: Callable[[], None]) -> None:
        if name in self._graphs:
            return self._graphs[name]()
        loops = experts.loops
        f()  # it may compile, which a capture cannot
        if self._replays and experts.loops == loops:  # experts that loop wait for the GPU, and cannot be captured
            self._graphs[name] = captured(f, self.device)

    def _in_mesh(self) -> contextlib.AbstractContextManager[None]:
        is_split = self._mesh is not None and self._mesh.size > self._mesh.shape.get("data", 1)
        return as_own_rank(self._mesh) if self._mesh and is_split else contextlib.nullcontext()


def _one_token(
    model: Model, params: Params, tokens: Tensor, positions: Tensor, past: Entries, stripe: Stripe
) -> tuple[Tensor, Entries]:
    """The logits [B, vocab] after tokens [B] at positions [B], and what they add to the cache."""
    context = CachedContext.of(tokens[:, None], positions, model._dtype(params), stripe)
    return forward(model, params, tokens[:, None], context, past)


@functools.cache
def _decode_step(compile: Compile) -> Callable[..., tuple[Tensor, Entries]]:
    """Shared by all calls, so that a second prompt compiles nothing."""
    if compile not in (True, False, "trace"):
        raise InputError(f'compile must be True, False or "trace", got {compile!r}.')
    return parallel.jit(_one_token, compile=compile) if compile else _one_token
