"""`scan`: pytrees in and out of a loop, and the checks on them."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from layers._core.call import ChangesState, FlatCall
from layers._core.draws import uncounted
from layers._core.flat import Tensors
from layers._core.regions import Loop
from layers._core.scan.dynamo import loop_under_dynamo
from layers._core.scan.loop import in_chunks
from layers._core.state import COMPILER
from layers._core.torch.functorch import needs_gradient
from layers._core.torch.trees import keystr, same_structure, tree_flatten, tree_flatten_with_path, tree_unflatten

Body = Callable[[Any, Any], tuple[Any, Any]]

_NUMBERS = (bool, int, float, complex)


def scan(
    body: Body,
    carry: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
    checkpoint: bool | int = False,
) -> tuple[Any, Any]:
    """`carry, y = body(carry, x)` for each row x of xs. Gives the last carry and the stacked ys, as `jax.lax.scan`.

    Under `parallel.jit` and `torch.compile` the body is compiled once, whatever the length. Tensors that it closes
    over get their gradients.

    Args:
        body: a pure function. It must return a carry with the structure, shapes and dtypes of the one it was given.
        carry: a pytree of tensors, numbers and None. So is y, whose tensors [...] come back as [T, ...].
        xs: a pytree of tensors [T, ...] and None.
        length: T, which is needed where xs holds no tensor.
        reverse: go from the last row to the first. ys[t] still belongs to xs[t].
        checkpoint: keep only the carry between chunks of this many steps, and run each chunk again in the backward
            pass. True makes chunks of √T steps.

    >>> scan(lambda total, x: (total + x, total), 0, torch.tensor([1, 2, 3]))
    (tensor(6), tensor([0, 1, 3]))
    """
    rows, xs_form = _flatten(xs, "xs", numbers=False)
    length = _length(xs, rows, length)
    chunk = _chunk(checkpoint, length)
    leaves, carry_form = _flatten(carry, "carry", numbers=True)
    step = _Step(body, carry_form, xs_form)
    state = _as_tensors(leaves, rows)
    if not length or not all(isinstance(x, Tensor) for x in leaves):
        # Only a call of the body can tell the dtype of a number, or the shapes of ys that have no rows.
        first = [x[0] if length else x.new_zeros(x.shape[1:]) for x in rows]
        with uncounted():
            new = step.call(state, first)[0]
        state = [x if isinstance(x, Tensor) else _number_like(x, y) for x, y in zip(leaves, new, strict=True)]
        if not length:
            results, ys_form = _run_step([*state, *first], step)
            return carry_form.fill(state), ys_form.fill([y.new_zeros(0, *y.shape) for y in results[len(state) :]])
    if torch.compiler.is_dynamo_compiling():
        results, ys_form = _under_dynamo(step, state, rows, length, reverse, chunk)
    elif COMPILER.get() or (chunk and torch.is_grad_enabled()):
        results, ys_form = _lifted(step, state, rows, length, reverse, chunk)
    else:
        results, ys_form = _eager(step, state, rows, length, reverse)
    return carry_form.fill(results[: len(state)]), ys_form.fill(results[len(state) :])


class _Form(NamedTuple):
    """A pytree without its tensors."""

    structure: Any
    present: tuple[bool, ...]  # false for a leaf that is None

    def equals(self, other: "_Form") -> bool:
        return self.present == other.present and same_structure(self.structure, other.structure)

    def fill(self, values: Any) -> Any:
        rest = iter(values)
        return tree_unflatten([next(rest) if present else None for present in self.present], self.structure)


class _Step(NamedTuple):
    body: Body
    carry: _Form
    xs: _Form

    def call(self, state: Tensors, row: Tensors) -> tuple[list[Tensor], Any]:
        result = self.body(self.carry.fill(state), self.xs.fill(row))
        if not isinstance(result, tuple | list) or len(result) != 2:
            got = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
            raise TypeError(f"scan's body must return a pair (carry, y), got {got}. Either may be None.")
        leaves, form = _flatten(result[0], "the new carry", numbers=True)
        if not form.equals(self.carry):
            old = self.carry.fill(state)
            leaves, form = _flatten(_ordered_like(result[0], old), "the new carry", numbers=True)
            if not form.equals(self.carry):
                raise TypeError(f"scan's body must keep the carry's structure, but {_difference(old, result[0])}.")
        pairs = zip(leaves, state, strict=True)
        return [y if isinstance(y, Tensor) else _number_like(y, x) for y, x in pairs], result[1]


def _run_step(tensors: Tensors, step: _Step) -> tuple[Tensors, _Form]:
    """[*carry, *x] -> [*carry, *y], and y's form."""
    count = sum(step.carry.present)
    new, y = step.call(tensors[:count], tensors[count:])
    for i, (a, b) in enumerate(zip(tensors[:count], new, strict=True)):
        if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
            path = _paths(step.carry.fill(new))[i]
            raise TypeError(
                f"scan's body must keep the carry's shapes, dtypes and devices, but carry{path} went in as "
                f"{_describe(a)} and came out as {_describe(b)}. Start it as the body returns it, or convert it back."
            )
    leaves, form = _flatten(y, "y", numbers=True)
    return [*new, *_as_tensors(leaves, tensors)], form


def _eager(step: _Step, state: Tensors, xs: Tensors, length: int, reverse: bool) -> tuple[Tensors, _Form]:
    rows, order, ys = [x.unbind() for x in xs], -1 if reverse else 1, []
    forms: list[_Form] = []
    for t in range(length)[::order]:
        results, form = _run_step([*state, *(x[t] for x in rows)], step)
        state, y = results[: len(state)], results[len(state) :]
        forms = forms or [form]
        if form != forms[0]:
            raise TypeError(f"scan's body must return a y of one structure at every step, but it changed at step {t}.")
        ys.append(y)
    return [*state, *map(torch.stack, zip(*ys[::order], strict=True))], forms[0]


def _lifted(step: _Step, state: Tensors, xs: Tensors, length: int, reverse: bool, chunk: int) -> tuple[Tensors, _Form]:
    try:
        return _as_one_loop(step, state, xs, length, reverse, chunk)
    except ChangesState:
        if length == 1:
            return _eager(step, state, xs, length, reverse)
    # Loop peeling: the body may just have filled a cache. If so, it changes nothing after its first step.
    count, order = len(state), -1 if reverse else 1
    one, others = (slice(-1, None), slice(-1)) if reverse else (slice(1), slice(1, None))
    first, _ = _eager(step, state, [x[one] for x in xs], 1, reverse)
    rest, form = _as_one_loop(step, first[:count], [x[others] for x in xs], length - 1, reverse, chunk)
    return [*rest[:count], *(torch.cat(pair[::order]) for pair in zip(first[count:], rest[count:], strict=True))], form


def _as_one_loop(
    step: _Step, state: Tensors, xs: Tensors, length: int, reverse: bool, chunk: int
) -> tuple[Tensors, _Form]:
    call = FlatCall(_run_step, ([*state, *(x[0] for x in xs)], step), {}, looped=True)
    if COMPILER.get() is None and not needs_gradient(*call.tensors):
        return _eager(step, state, xs, length, reverse)
    seeds, constants = call.seeds.current, call.tensors[len(state) + len(xs) :]
    loop = Loop(call.seeds.carried(call.flat), len(seeds) + len(state), len(xs), length, reverse)
    return call.finish(in_chunks(loop, [*seeds, *state, *xs, *constants], chunk)[len(seeds) :], length)


def _under_dynamo(
    step: _Step, state: Tensors, xs: Tensors, length: int, reverse: bool, chunk: int
) -> tuple[Tensors, _Form]:
    forms = []

    def flat(tensors: Tensors) -> Tensors:
        results, form = _run_step(tensors, step)
        forms.append(form)
        return results

    return loop_under_dynamo(flat, state, xs, length, reverse, chunk), forms[0]


def _flatten(tree: Any, name: str, numbers: bool) -> tuple[list[Any], _Form]:
    leaves, structure = tree_flatten(tree)
    found = [x for x in leaves if x is not None]
    for i, x in enumerate(found):
        if not (isinstance(x, Tensor) or (numbers and isinstance(x, _NUMBERS))):
            raise TypeError(
                f"scan takes pytrees of tensors{', numbers' * numbers} and None, but {name}{_paths(tree)[i]} is of "
                f"type {type(x).__name__}. Hold tensors in tuples, lists or dicts, and close over the rest."
            )
    return found, _Form(structure, tuple([x is not None for x in leaves]))


def _length(xs: Any, rows: Tensors, length: int | None) -> int:
    if length is not None and (isinstance(length, bool) or not isinstance(length, int) or length < 0):
        raise ValueError(f"length must be a whole number of at least 0, got {length!r}.")
    for i, x in enumerate(rows):
        if not x.dim():
            raise ValueError(f"scan goes along the first dimension, but xs{_paths(xs)[i]} has none. Close over it.")
        if x.shape[0] != (rows[0].shape[0] if length is None else length):
            other = f"xs{_paths(xs)[0]} has {len(rows[0])}" if length is None else f"length is {length}"
            raise ValueError(f"scan needs one number of steps, but xs{_paths(xs)[i]} has {len(x)} rows and {other}.")
    if length is None and not rows:
        raise ValueError("xs holds no tensor, so scan needs `length`.")
    return operator.index(rows[0].shape[0] if length is None else length)  # specialises a symbolic size


def _chunk(checkpoint: bool | int, length: int) -> int:
    if isinstance(checkpoint, bool):
        return math.ceil(math.sqrt(length)) if checkpoint else 0
    if not isinstance(checkpoint, int) or checkpoint < 1:
        raise ValueError(f"checkpoint must be True, False or a positive number of steps, got {checkpoint!r}.")
    return operator.index(checkpoint)


def _as_tensors(leaves: list[Any], others: Tensors) -> list[Tensor]:
    device = next((x.device for x in (*leaves, *others) if isinstance(x, Tensor)), None)
    return [x if isinstance(x, Tensor) else torch.full((), x, device=device) for x in leaves]


def _number_like(number: Any, x: Tensor) -> Tensor:
    """The number in x's dtype, unless that would lose a fraction."""
    return torch.full((), number, dtype=torch.full((), number).add(x.new_zeros(1)).dtype, device=x.device)


def _ordered_like(new: Any, old: Any) -> Any:
    """A dict's order is no part of the structure."""
    if type(new) is dict and type(old) is dict and new.keys() == old.keys():
        return {name: _ordered_like(new[name], old[name]) for name in old}
    if type(new) is type(old) and isinstance(new, tuple | list) and len(new) == len(old):
        items = [_ordered_like(a, b) for a, b in zip(new, old, strict=True)]
        return type(new)(*items) if hasattr(new, "_fields") else type(new)(items)
    return new


def _paths(tree: Any) -> list[str]:
    return [keystr(path) for path, x in tree_flatten_with_path(tree)[0] if x is not None]


def _difference(old: Any, new: Any) -> str:
    before, after = _paths(old), _paths(new)
    changes = [f"carry{path} is gone" for path in before if path not in after]
    changes += [f"carry{path} is new" for path in after if path not in before]
    return " and ".join(changes[:4]) or f"it went in as {tree_flatten(old)[1]} and came out as {tree_flatten(new)[1]}"


def _describe(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)} on {x.device}"
