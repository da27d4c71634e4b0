"""Reading and patching what a model's modules compute, by name. Each gives a new pure function."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layers import Context, Experts, Mask
from layers._core import ACTIVATION_TAPE, AMBIENT, replace_in, setting
from zoo._errors import InputError
from zoo._models.block import Block
from zoo._models.model import Model, as_model
from zoo._patterns import Patterns, matching

Patch = Callable[[Tensor, Context], Tensor]
_INPUT, _WEIGHTS = ":input", ":weights"
_QUERIES_AT_ONCE = 64  # the narrowest values for which the kernels' tiles are made


class _Chosen(NamedTuple):
    """Whose attention weights to read."""

    heads: tuple[int, ...] | None
    queries: tuple[int, ...]


def activations(
    model: Model | nn.Module,
    params: Mapping[str, Tensor],
    tokens: Tensor,
    segments: Tensor | None = None,
    mesh: Any = None,
    *,
    names: Patterns,
    mask: Mask | None = None,
    positions: Tensor | None = None,
    heads: Sequence[int] | None = None,
    queries: Sequence[int] | None = None,
) -> dict[str, Tensor]:
    """The result [..., T, *features] of each module whose name fits `names`, such as "blocks.*.mlp".

    "blocks.3" is the residual stream after that block. A name that ends in ":input" is the module's first argument.
    One that ends in ":weights" is its attention weights [..., heads, queries, T], for these `heads` (by default all)
    and `queries`. A query is a token's index in its document, so a packed row holds each document's weights in turn.

    >>> model = Model(preset("tiny"))
    >>> found = activations(model, model.init(), torch.arange(5), names=["embed", "blocks.0.mlp.down:input"])
    >>> {name: tuple(x.shape) for name, x in found.items()}
    {'embed': (5, 128), 'blocks.0.mlp.down:input': (5, 384)}
    """
    names = [names] if isinstance(names, str) else list(names)
    model = as_model(model)
    chosen = _choose(names, heads, queries, tokens.shape[-1])
    tapped = model._with_module(_tapped(model, [(names, None)], chosen))
    with ExitStack() as stack:
        if chosen and torch.is_inference_mode_enabled():  # in which torch 2.11's vjp gives zeros
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        found = tapped._run(lambda found: found, params, tokens, segments, mesh, mask, positions)
    return {name: x.movedim(-3, -1) if name.endswith(_WEIGHTS) else x for name, x in found.items()}


def _choose(names: list[str], heads: Any, queries: Any, length: int) -> _Chosen | None:
    if not any(name.endswith(_WEIGHTS) for name in names):
        if heads is not None or queries is not None:
            raise InputError('`heads` and `queries` choose attention weights, but no name ends in ":weights".')
        return None
    if queries is None:
        raise InputError("Attention weights need `queries`, such as [0, 7]. For all T × T of them, pass range(T).")
    return _Chosen(None if heads is None else _indices(heads, "heads"), _indices(queries, "queries", length))


def _indices(given: Any, name: str, count: float = torch.inf) -> tuple[int, ...]:
    if not (isinstance(given, Sequence) and given and all(type(i) is int and 0 <= i < count for i in given)):
        below = "" if count == torch.inf else f" to {count - 1}"
        raise InputError(f"`{name}` is a list of whole numbers from 0{below}, got {given!r}.")
    return tuple(given)


def patch(model: Model | nn.Module, patches: Mapping[str, Patch]) -> Model:
    """The model in which each named activation x is replaced by `f(x, context)`. It takes the same `params`.

    Names are as for `activations`. Find a token by `context.positions`, not by its index in x: on a mesh and in
    decoding, x holds only some of the tokens. Tensors that `f` closes over get gradients.

    >>> model = Model(preset("tiny"))
    >>> ablated = patch(model, {"blocks.1.mlp": lambda x, context: x * 0})
    >>> ablated(model.init(), torch.arange(5)).shape
    torch.Size([5, 257])
    """
    if not isinstance(patches, Mapping) or not patches or not all(map(callable, patches.values())):
        raise InputError('patch takes a dict from names to functions, as in {"blocks.0": lambda x, context: x * 0}.')
    model = as_model(model)
    return model._with_module(_tapped(model, [([pattern], f) for pattern, f in patches.items()]), Patched)


@dataclasses.dataclass(init=False, eq=False, repr=False)
class Patched(Model):
    """As a dataclass it is searched for tensors, which its patches may hold. `jit` takes a plain model as static."""

    def with_options(self, **options: Any) -> Model:
        if (options.get("precision", old := self._options["precision"]) == "float8") != (old == "float8"):
            raise InputError("A patched model cannot change to or from float8. Set the precision, and patch it last.")
        model = super().with_options(**options)
        return model._with_module(model._module, Patched)


def _tapped(model: Model, wishes: list[tuple[list[str], Patch | None]], chosen: _Chosen | None = None) -> nn.Module:
    """Each wish is patterns and their patch, or None to read."""
    root = model._current()
    modules = dict(_by_token(root))
    needed, taps = list(getattr(root, "_needed", ())), []
    for patterns, f in wishes:
        suffixes = (_INPUT, _WEIGHTS) if chosen else (_INPUT,)
        for suffix in ("", *suffixes):
            own = [p for p in patterns if (p.endswith(suffix) if suffix else not p.endswith(suffixes))]
            names = [name + suffix for name in modules]
            taps += [(name.removesuffix(suffix), name, f) for name in matching(own, names, "module")]
            needed += [(p, tuple(matching(p, names, "module"))) for p in own if p[:1] != "!"]
    classes = {id(modules[path]): _mixed(_Tap, modules[path]) for path, _, _ in taps}
    new: Any = replace_in(root, classes | {id(root): _mixed(_Root, root)})
    for path, name, f in taps:
        module = new.get_submodule(path)
        if name.endswith(_WEIGHTS):
            if any(other.endswith(_WEIGHTS) and other.startswith(f"{path}.") for _, other, _ in taps):
                raise InputError(f'{name} holds another module that is named too. Name only "*.attention:weights".')
            module._weighing = _weighing(name, chosen)
        else:
            module._taps = (*module._taps, (name, f))
    for block in (module for module in new.modules() if isinstance(module, Block)):
        block.tile = None  # or its MLP would run several times, on some of the tokens
    new._needed, new._reads = tuple(needed), wishes[-1][1] is None
    new._is_constant = False  # unlike a plain decoder, since its patches are the user's
    return new


def _by_token(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules below, but for those whose rows are sorted by expert."""
    for name, module in parent.named_children():
        if not (isinstance(parent, Experts) and name == "experts"):
            yield prefix + name, module
            yield from _by_token(module, f"{prefix}{name}.")


def _mixed(mixin: type, obj: Any) -> type:
    """obj's class, with the mixin."""
    kind: Any = type(obj)
    return kind if isinstance(obj, mixin) else _subclass(mixin, kind)


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__module__": __name__})


class _Tape(NamedTuple):
    context: Context
    found: dict[str, Tensor | None]  # None where a patch ran


def _context() -> Context:
    return (AMBIENT.get() or {})["context"]


def _as_ambient(context: Context) -> AbstractContextManager[None]:
    """As an ambient value, the context enters every region without being passed to each module."""
    return setting(AMBIENT, {**(AMBIENT.get() or {}), "context": context})


def _collecting(context: Context, f: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Tensor | None]]:
    with _as_ambient(context), setting(ACTIVATION_TAPE, tape := _Tape(context, {})):
        return f(*args, **kwargs), tape.found


def _note(name: str, x: Tensor | None) -> None:
    tape = ACTIVATION_TAPE.get()
    if x is None:
        if tape is not None:  # a backward pass may run a patch again, after the tape has ended
            tape.found.setdefault(name, None)
        return
    # A recomputed or compiled function has its own copy of the context, and its tensors must not leave it.
    if tape is None or tape.context is not _context():
        raise InputError(f"{name} runs inside layers.remat or scan, and cannot be read there. Use context.block.")
    if x.shape[: tape.context.positions.dim()] != tape.context.positions.shape:
        raise InputError(f"{name} has shape {tuple(x.shape)}, which is not [..., T, *features]. Name another module.")
    if tape.found.get(name) is not None:
        raise InputError(f"{name} runs more than once in a forward pass, so it has no single activation.")
    tape.found[name] = x


class _Root:
    _needed: tuple[tuple[str, tuple[str, ...]], ...]  # each pattern, and the names that fit it
    _reads: bool

    def forward(self, tokens: Tensor, context: Context) -> Any:
        context = _mixed(_Collecting, context)(**vars(context))
        output, found = _collecting(context, super().forward, tokens, context)  # type: ignore[misc]
        for pattern, names in self._needed:
            if not any(name in found for name in names):
                raise InputError(f"No module named like {pattern!r} is called in the forward pass. Name one that is.")
        return {name: x for name, x in found.items() if x is not None} if self._reads else output


class _Collecting:
    def block(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        with _as_ambient(dataclasses.replace(self, aux={})):  # what was sown so far is no input of the block
            result, found = super().block(_collecting, self, module, *args, **kwargs)  # type: ignore[misc]
        for name, x in found.items():
            _note(name, x)
        return result


@functools.cache
def _weighing(name: str, chosen: _Chosen) -> type:
    """A mixin for a context, whose `attend` also notes the chosen weights."""

    class Weighing:
        def attend(self: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **scores: Any) -> Any:
            if self._offsets is not None:
                raise InputError(
                    f"{name} cannot be read where completions share a prompt, since each has a query of that index. "
                    "Give each completion its own row."
                )
            attend, options = super().attend, scores | {"return_lse": False}  # type: ignore[misc]
            _note(name, _weights(lambda k, v: attend(q, k, v, *mask, **options), q, k, self._depth, chosen))
            return attend(q, k, v, *mask, **scores)

    return Weighing


def _weights(attend: Callable[..., Tensor], q: Tensor, k: Tensor, depth: Tensor, chosen: _Chosen) -> Tensor:
    """[..., T, heads, queries]. A query's weights are its output's gradient for the values, one column for each query.

    So attention's own backward pass finds them, under any mask and on any mesh, in memory linear in T.
    """
    count = q.shape[-2]
    heads = _indices(chosen.heads or range(count), "heads", count)
    k, parts = k.repeat_interleave(count // k.shape[-2], -2), []  # or a group's heads would be added up
    for start in range(0, len(chosen.queries), _QUERIES_AT_ONCE):
        asked = torch.stack([depth == i for i in chosen.queries[start : start + _QUERIES_AT_ONCE]], -1)
        asked = asked[..., None, :].to(q.dtype).expand(*q.shape[:-1], -1)
        (weights,) = torch.func.vjp(functools.partial(attend, k), torch.zeros_like(asked))[1](asked)
        parts.append(torch.stack([weights[..., h, :] for h in heads], -2))
    return torch.cat(parts, -1)


class _Tap:
    _taps: tuple[tuple[str, Patch | None], ...] = ()
    _weighing: type | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        def weighing(x: Any) -> Any:
            return _mixed(self._weighing, x)(**vars(x)) if self._weighing and isinstance(x, Context) else x

        args, kwargs = tuple(map(weighing, args)), {name: weighing(x) for name, x in kwargs.items()}
        for name, f in self._taps:
            if name.endswith(_INPUT):
                args = _through(name, f, args)
        result = super().forward(*args, **kwargs)  # type: ignore[misc]
        for name, f in self._taps:
            if not name.endswith(_INPUT):
                result = _through(name, f, result)
        return result


def _through(name: str, f: Patch | None, x: Any) -> Any:
    """Of a tuple, the activation is the first item."""
    if isinstance(x, tuple) and x:
        items = _through(name, f, x[0]), *x[1:]
        return x._make(items) if hasattr(x, "_make") else items
    if not isinstance(x, Tensor):
        raise InputError(f"{name} is no tensor, but {type(x).__name__}.")
    _note(name, x if f is None else None)
    new = x if f is None else f(x, _context())
    if not isinstance(new, Tensor) or new.shape != x.shape:
        got = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
        raise InputError(f"The patch of {name} must return a tensor of its input's shape {tuple(x.shape)}, got {got}.")
    return new.to(x.dtype)
