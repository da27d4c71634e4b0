"""Find the tensors that a function or object holds, and rebuild it around others.

`remat`, `shard_map` and `jit` must see every tensor as an input. This walks arguments, closures, the globals that
the user's own functions name, modules, containers and dataclasses. Each caller raises if a tensor escaped the walk.
"""

import argparse
import collections
import copy
import dataclasses
import dis
import enum
import functools
import gc
import hashlib
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from layers._torch.tracing import is_fake
from layers._torch.trees import SUPPORTED_NODES

Build = Callable[[Sequence[Any]], Any]

_VALUES = (type(None), bool, int, str, bytes, range, torch.dtype, torch.device, torch.Size, enum.Enum, frozenset)
_BY_REPR, _TABLES, _CONTAINERS = (float, complex, slice), (dict, set), (list, tuple, dict, set)
_RECORDS = (nn.Module, types.SimpleNamespace, argparse.Namespace)  # besides dataclasses and the user's own classes
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})
_LONGEST_CAPTURED = 10_000  # a captured container beyond this is a data set, too slow to walk on every call
_UNSET = object()


class Lifted(NamedTuple):
    tensors: list[Tensor]
    key: Hashable  # equal for two objects that differ only in their tensors
    build: Build  # the object again, around as many other tensors


def lift(obj: Any, *, sort_dicts: bool = False, freeze_captured: bool = False) -> Lifted:
    """With `freeze_captured`, a captured list, dict or object that holds no tensor is keyed by its identity."""
    return _Walker(sort_dicts, freeze_captured).lift(obj)


def lift_result(obj: Any) -> Lifted:
    """`lift` for a traced result, which is rebuilt for many calls. Each gets lists and dicts of its own."""
    walker = _Walker(sort_dicts=False, freeze_captured=False, unopened=[])
    lifted = walker.lift(obj)
    for leaf in walker.unopened or ():
        if _hides_traced_tensor(leaf):
            raise TypeError(
                f"A traced function returned a tensor inside a {type(leaf).__name__}, which cannot be taken apart. "
                "Return tensors in tuples, lists, dicts or dataclasses."
            )
    return lifted


def _hides_traced_tensor(obj: Any) -> bool:
    level = [obj]
    for _ in range(4):  # enough for an object, its fields, a container among them and a closure's cell
        level = [x for x in level if not isinstance(x, type | types.ModuleType | types.FunctionType | Tensor)]
        level = gc.get_referents(*level[:_LONGEST_CAPTURED])
        if any(isinstance(x, Tensor) and is_fake(x) for x in level):
            return True
    return False


def substitute(obj: Any, others: Mapping[int, Any]) -> Any:
    """obj again, with others[id(x)] wherever it holds such an x."""
    walker = _Walker(sort_dicts=False, freeze_captured=False, is_leaf=lambda x: id(x) in others)
    _, build = walker.walk(obj, captured=True)
    return build(_Run([others[id(x)] for x in walker.leaves], {})) if walker.leaves else obj


class _Same:
    """A key that compares by identity and keeps its object alive."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def __hash__(self) -> int:
        return id(self.obj)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.obj is self.obj


class _Run(NamedTuple):
    """One rebuilding."""

    leaves: Sequence[Any]
    made: dict[int, Any]  # by each object's number, so that what was shared stays shared


_Rebuild = Callable[[_Run], Any]


def _is_tensor(obj: Any) -> bool:
    return isinstance(obj, Tensor) and not (obj.is_meta and isinstance(obj, nn.Parameter))


def _always_a_leaf(kind: type) -> bool:
    return issubclass(kind, Tensor) and not issubclass(kind, nn.Parameter)


class _Walker:
    def __init__(
        self,
        sort_dicts: bool,
        freeze_captured: bool,
        is_leaf: Callable[[Any], bool] = _is_tensor,
        unopened: list[Any] | None = None,  # for a result: collects the objects that the walk cannot look into
    ) -> None:
        self.sort_dicts, self.freeze_captured, self.is_leaf, self.unopened = (
            sort_dicts,
            freeze_captured,
            is_leaf,
            unopened,
        )
        self.leaves: list[Any] = []
        self.found = 0  # counts a leaf each time that it is reached, and each cycle, which may lead to one
        self.seen: dict[int, tuple[Any, int, _Rebuild, int]] = {}

    def lift(self, obj: Any) -> Lifted:
        key, build = self.walk(obj, captured=False)
        return Lifted(self.leaves, key, lambda tensors: build(_Run(tensors, {})))

    def walk(self, obj: Any, captured: bool) -> tuple[Any, _Rebuild]:
        if isinstance(obj, _VALUES):
            return (type(obj), obj), lambda _: obj
        if self.is_leaf(obj):
            at = len(self.leaves)
            self.leaves.append(obj)
            self.found += 1
            return Tensor, lambda run: run.leaves[at]
        if isinstance(obj, _BY_REPR):
            return (type(obj), repr(obj)), lambda _: obj  # repr tells -0.0 from 0.0, and nan equals itself
        if not (captured or callable(obj) or hasattr(obj, "__dict__")):
            # Whether two plain containers are one object must not change the key; a cycle through one is not legal.
            return self.open(obj, captured)
        if id(obj) in self.seen:
            _, number, rebuild, found = self.seen[id(obj)]
            self.found += found
            return ("again", number), rebuild
        number, before, back = len(self.seen), self.found, _back_reference(obj, len(self.seen))
        self.seen[id(obj)] = obj, number, back or (lambda _: obj), back is not None
        key, build = self.open(obj, captured)

        def once(run: _Run) -> Any:
            if number not in run.made:
                new = build(run)
                if number in run.made:  # a cycle has been given an empty module
                    run.made[number].__dict__.update(new.__dict__)
                run.made.setdefault(number, new)
            return run.made[number]

        self.seen[id(obj)] = obj, number, once, self.found - before
        return key, once

    def open(self, obj: Any, captured: bool) -> tuple[Any, _Rebuild]:
        if isinstance(obj, types.FunctionType):
            return self.function(obj)
        opened = None if captured and _is_long(obj) else _open(obj, self.sort_dicts and not captured)
        if opened is None:
            if self.unopened is not None and not captured:
                self.unopened.append(obj)
            return _leaf_key(obj, captured), lambda _: obj
        static, children, close = opened
        before, is_module = self.found, isinstance(obj, nn.Module)
        keys, build = self.each(children, captured and not is_module)
        key = type(obj), static, keys
        anew = self.unopened is not None and not captured and type(obj) in (list, dict)
        if self.found == before and not (anew or isinstance(obj, (tuple, functools.partial))):
            # A pytree may be made anew for each walk, as the parts of a mask are, so its identity means nothing.
            is_value = type(obj) in SUPPORTED_NODES and not isinstance(obj, (*_CONTAINERS, collections.deque))
            frozen = captured and self.freeze_captured and not (is_module or is_value)
            return _Same(obj) if frozen else key, lambda _: obj
        return key, lambda run: close(build(run))

    def each(self, children: Iterable[Any], captured: bool) -> tuple[tuple[Hashable, ...], Callable[[_Run], list[Any]]]:
        children = list(children)
        if len(children) > 4 and self.is_leaf is _is_tensor and all(map(_always_a_leaf, set(map(type, children)))):
            start, end = len(self.leaves), len(self.leaves) + len(children)  # parameters, all in one go
            self.leaves += children
            self.found += len(children)
            return (Tensor,) * len(children), lambda run: list(run.leaves[start:end])
        keys, builds = zip(*[self.walk(child, captured) for child in children], strict=True) if children else ((), ())
        return keys, lambda run: [build(run) for build in builds]

    def function(self, f: types.FunctionType) -> tuple[Any, _Rebuild]:
        cells, cell_names, names = _scope(f)

        def current() -> list[Any]:
            held = [_contents(cells[name]) for name in cell_names] + [f.__globals__.get(name) for name in names]
            return [*held, f.__defaults__, f.__kwdefaults__]

        keys, build_values = self.each(current(), captured=True)

        def build(run: _Run) -> Any:
            # The values are those at the time of the walk, so a loop variable that has since moved on does no harm.
            values = build_values(run)
            if all(new is old for new, old in zip(values, current(), strict=True)):
                return f
            new_cells = {n: types.CellType(v) for n, v in zip(cell_names, values, strict=False) if v is not _UNSET}
            named = zip(names, values[len(cell_names) :], strict=False)
            changed = {name: value for name, value in named if value is not f.__globals__.get(name)}
            scope = {**f.__globals__, **changed} if changed else f.__globals__
            rebuilt = types.FunctionType(f.__code__, scope, f.__name__, values[-2], (*(cells | new_cells).values(),))
            rebuilt.__kwdefaults__ = values[-1]
            rebuilt.__dict__.update(f.__dict__)
            return rebuilt

        assigned = tuple(_Same(cell) for name, cell in cells.items() if name not in cell_names)
        return (f.__code__, id(f.__globals__), keys, assigned), build


def _scope(f: types.FunctionType) -> tuple[dict[str, types.CellType], list[str], list[str]]:
    """f's cells, and the names of the cells and the globals that count as part of it."""
    cell_names, global_names = _names_read(f.__code__)
    cells = dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))
    return cells, cell_names, [name for name in global_names if name in f.__globals__] if _is_users(f) else []


def _back_reference(obj: Any, number: int) -> _Rebuild | None:
    """What a cycle back to obj gets while obj is being rebuilt. None: it gets the original."""
    if isinstance(obj, types.FunctionType):
        return lambda run: functools.wraps(obj)(lambda *args, **kwargs: run.made[number](*args, **kwargs))
    if isinstance(obj, nn.Module):
        return lambda run: run.made.setdefault(number, object.__new__(type(obj)))
    return None


def _open(obj: Any, sort_dicts: bool) -> tuple[Hashable, Iterable[Any], Callable[[list[Any]], Any]] | None:
    """An object's static part, its children, and how to make it from other children. None for a leaf."""
    kind = type(obj)
    if kind in (tuple, list):
        return None, obj, kind
    if isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return None, obj, lambda values: kind(*values)
    if kind is dict:
        by_name = sort_dicts and all(issubclass(key_type, str) for key_type in set(map(type, obj)))
        names = sorted(obj) if by_name else list(obj)
        return tuple(names), list(map(obj.__getitem__, names)), lambda values: dict(zip(names, values, strict=True))
    if kind in SUPPORTED_NODES:
        node = SUPPORTED_NODES[kind]
        children, context = node.flatten_fn(obj)
        return lift(context).key, children, lambda values: node.unflatten_fn(values, context)
    if kind is functools.partial:
        return None, (obj.func, obj.args, obj.keywords), lambda v: functools.partial(v[0], *v[1], **v[2])
    if kind is types.MethodType:
        return None, (obj.__func__, obj.__self__), lambda v: types.MethodType(*v)
    if kind in (types.BuiltinMethodType, types.MethodWrapperType) and isinstance(obj.__self__, Tensor):
        return obj.__name__, (obj.__self__,), lambda v: getattr(v[0], obj.__name__)
    if hasattr(kind, "_lifted_as"):  # a wrapper that may be replaced by what it wraps
        return None, (obj._lifted_as,), lambda v: v[0]
    if isinstance(obj, type | types.ModuleType):
        return None
    if not (isinstance(obj, _RECORDS) or dataclasses.is_dataclass(obj) or _is_users(kind)):
        return None
    fields = getattr(obj, "__dict__", {}) | {
        name: getattr(obj, name) for name in _slots(obj.__class__) if hasattr(obj, name)
    }
    # A module has a dozen empty hook tables, which are not worth a walk.
    names = [n for n, v in fields.items() if not (isinstance(v, _TABLES) and not v and n.startswith("_"))]
    items = dict(obj.items() if isinstance(obj, dict) else enumerate(obj) if isinstance(obj, list) else ())
    if not fields and not items:
        return None
    children = [*(fields[name] for name in names), *items.values()]
    return (tuple(names), tuple(items)), children, functools.partial(_with_fields, obj, names, list(items))


@functools.lru_cache(maxsize=4096)
def _slots(kind: Any) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _with_fields(obj: Any, names: list[str], items: list[Any], values: list[Any]) -> Any:
    new: Any = object.__new__(type(obj)) if isinstance(obj, nn.Module) else copy.copy(obj)
    if isinstance(obj, nn.Module):
        new.__dict__.update(obj.__dict__)
    for name, value in zip(names, values, strict=False):
        object.__setattr__(new, name, value)
    for item, value in zip(items, values[len(names) :], strict=True):
        new[item] = value
    return new


def _leaf_key(obj: Any, captured: bool) -> Any:
    if isinstance(obj, set):
        return frozenset(obj)
    if isinstance(obj, Tensor):  # a skeleton's weight
        return obj.shape, obj.dtype
    if hasattr(obj, "__array_interface__") and not isinstance(obj, type) and not (captured and _is_long(obj)):
        return type(obj), obj.shape, obj.dtype, hashlib.sha256(obj.tobytes()).digest()
    return (type(obj), obj) if isinstance(obj, Hashable) else _Same(obj)


def _is_long(obj: Any) -> bool:
    if isinstance(obj, _CONTAINERS):
        return len(obj) > _LONGEST_CAPTURED
    return hasattr(type(obj), "__array_interface__") and obj.size > _LONGEST_CAPTURED


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def _is_users(obj: types.FunctionType | type) -> bool:
    """Whether a function or class is the user's own. Installed libraries hold no tensors in their globals."""
    if isinstance(obj, type):
        return _is_users_module(obj.__module__)
    return _is_users_module(obj.__globals__.get("__name__") or "__main__")


@functools.cache
def _is_users_module(name: str) -> bool:
    if name == "__main__":  # also where an installed program runs the user's code under that name
        return True
    if name.partition(".")[0] in {"layers", "parallel", "zoo", "torch", *sys.stdlib_module_names}:
        return False
    return not (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_INSTALLED)


@functools.lru_cache(maxsize=4096)
def _names_read(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The free variables and globals that code reads and never assigns. One that it assigns stays shared."""
    read, assigned, pending = set(), set(), [code]
    while pending:
        inner = pending.pop()
        pending += [constant for constant in inner.co_consts if isinstance(constant, types.CodeType)]
        for instruction in dis.get_instructions(inner):
            if instruction.opname == "LOAD_GLOBAL":
                read.add(instruction.argval)
            elif instruction.opname == "STORE_GLOBAL" or (
                instruction.opname == "STORE_DEREF" and instruction.argval in inner.co_freevars
            ):
                assigned.add(instruction.argval)
    return [name for name in code.co_freevars if name not in assigned], sorted(read - assigned)
