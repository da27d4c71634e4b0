"""What one call of `generate` leaves for the next."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import parallel
from layers import Rope
from layers._core import Params, Survey, autocast_state, lift, versions
from parallel._internal import kernel_settings
from zoo._generation.session import Compile, Session, is_constant
from zoo._models.decoder import Decoder
from zoo._models.model import Model

_REWRITTEN = 16  # tokens at the end of a prompt that a chat template may write otherwise in the next turn


class Cache:
    """Pass the same one to several calls of `generate`, which then share its memory and its CUDA graphs.

    A lone prompt is read only from where it differs from the last one and its answer, as a conversation's next turn
    does. With another model, or other or changed weights, all of it is read.

    Args:
        copy_weights: decode from a copy of the weights, so that new ones need no new CUDA graph wherever they lie.
            Weights that are updated in place, as by a train step, need none anyway.

    >>> model, cache = Model(preset("tiny")), Cache()
    >>> (row,) = generate(model, params := model.init(), [[1, 2, 3]], 4, cache=cache, compile=False)
    >>> len(generate(model, params, [[*row.tolist(), 4, 5]], 4, cache=cache, compile=False)[0])  # reads 3 tokens
    13
    """

    def __init__(self, *, copy_weights: bool = False) -> None:
        self._copies = copy_weights
        self._session: Session | None = None
        self._key: Hashable = None
        self._weights: list[tuple[Any, int]] = []
        self._held: tuple[Sequence[int], int] = (), 0  # a lone row, and how much of it has been read
        self._mark: tuple[int, Any] = 0, {}  # a shorter length, and what has been overwritten since

    def _open(
        self, model: Model, given: Params, compile: Compile, together: int, mesh: parallel.Mesh | None
    ) -> Session:
        """The last call's session, if it serves."""
        params = parallel.gather(given)
        shapes = [(name, x.shape, x.stride(), x.dtype, x.device) for name, x in params.items()]
        modes = autocast_state(), torch.is_inference_mode_enabled(), kernel_settings()
        module = model._module if model._original is None else model._original
        state, others = (None, []) if is_constant(model) else _state_of(module)
        key = module, state, model._options, shapes, modes, compile, together, mesh
        weights = list(zip(tensors := [*given.values(), *others], versions(tensors), strict=True))
        session, is_new = self._session, key != self._key
        # An inference tensor does not count its changes.
        if is_new or any(
            old() is not x or then != now or x.is_inference()
            for (old, then), (x, now) in zip(self._weights, weights, strict=True)
        ):
            self._held = (), 0
        if session is None or is_new:
            self._session = self._key = session = None
            own = {name: x.clone() for name, x in params.items()} if self._copies else params
            session = Session(model, own, compile, together, mesh)
        else:
            for name, x in params.items() if self._copies else ():
                session.params[name].copy_(x)
            session.model = model
            # A graph holds the addresses of a user's own tensors too.
            session.use(session.params if self._copies else params, keep_graph=is_constant(model))
        self._session, self._key = session, key  # type: ignore[assignment]
        self._weights = [(weakref.ref(x), version) for x, version in weights]
        return session

    def _read(self, session: Session, ids: Sequence[int], held: Sequence[int], longest: int) -> None:
        """Prefill the one row, which holds the tokens `held` and may grow to `longest`."""
        start = next((i for i, (a, b) in enumerate(zip(held, ids, strict=False)) if a != b), len(held))
        start = min(start, len(ids) - 1)  # the last token gives the logits
        for rope in ropes_by_length(session.model):
            short = [length <= rope.original_length for length in (len(held), len(ids))]
            if not (all(short) or (rope.scaling == "longrope" and not any(short))):
                start = 0
        if start < len(held) and session.pools.forget(len(held)):
            start = self._mark[0] if self._mark[0] <= start else 0
            session.pools.restore(self._mark[1])
        self._mark = 0, {}
        if session.pools.forget(longest):
            if start < len(ids) - _REWRITTEN:
                session.read({0: ids}, start, start := len(ids) - _REWRITTEN)
            self._mark = start, session.pools.snapshot(longest)
        session.read({0: ids}, start)


def _state_of(module: nn.Module) -> tuple[Hashable, list[Tensor]]:
    """What a user's code reads beside the weights, as `jit` finds it: a key for its Python values, and its tensors."""
    opaque: set[int] = set()
    lifted = lift(module, opaque=opaque)
    survey = Survey({"module": module}, opaque)
    has_other_tensors = any(isinstance(x, tuple) and x[0] is Tensor for x in survey.values.values())  # as in a global
    return object() if survey.unwatchable or has_other_tensors else (lifted.key, survey.key()), lifted.tensors


def ropes_by_length(model: Model) -> set[Rope]:
    """Those of its RoPEs whose angles depend on the length of the row."""
    found = [x for module in model._module.modules() for x in vars(module).values() if isinstance(x, Rope)]
    found += [rope for rope, _ in model._module.ropes if rope] if isinstance(model._module, Decoder) else []
    return {rope for rope in found if rope.scaling in ("dynamic", "longrope")}
