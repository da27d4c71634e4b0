"""How an optimizer keeps its state between steps: in which dtype, and where. Its arithmetic sees none of this."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from layers._core import at_least_float32, differentiating, transforms_active, tree_map
from parallel._internal import as_rows_of, first_row, local_rows, to_device, to_host
from zoo._errors import InputError
from zoo.optim import _base as base
from zoo.optim._base import Params
from zoo.optim._blocks import BLOCK, dequantised, fits_blocks, quantised
from zoo.optim._compensation import compensated
from zoo.optim._rounding import HALVES, hashed, noise_for, random_bits, rounded

State = dict[str, Any]
Stored = Tensor | dict[str, Tensor]  # a moment of one parameter; in 8 bits, its codes and exponents


@dataclass(frozen=True)
class Storage:
    optimizer: str
    moments: tuple[str, ...]
    dtype: torch.dtype | None
    compensate: bool
    offload: bool
    seed: int

    def __post_init__(self) -> None:
        if self.dtype not in (None, torch.float32, torch.bfloat16, torch.int8):
            raise InputError(f"moment_dtype must be torch.float32, torch.bfloat16 or torch.int8, got {self.dtype!r}.")
        for name, value in ("compensate", self.compensate), ("offload", self.offload):
            if not isinstance(value, bool):
                raise InputError(f"{name} must be True or False, got {value!r}.")
        if type(self.seed) is not int or not -(2**63) <= self.seed < 2**63:
            raise InputError(f"seed must be a whole number that fits int64, got {self.seed!r}.")
        if not self.moments and (self.dtype or (self.offload and not self.compensate)):
            option = "moment_dtype" if self.dtype else "offload"
            raise InputError(f"Without momentum, {self.optimizer} keeps no moments. Leave out {option}.")

    def init(self, params: Params) -> State:
        state: State = {"step": base.zero_step(params)}
        for moment in self.moments:
            state[moment] = {name: self._put_away(self._zeros(moment, params[name])) for name in sorted(params)}
        if self.compensate:
            if not (short := _compensable(params)):
                raise InputError(
                    f"compensate=True is for bfloat16 parameters, and this {self.optimizer} has none. Convert them, or "
                    "leave it out."
                )
            state["remainder"] = {n: self._put_away(torch.zeros_like(p, dtype=torch.int8)) for n, p in short.items()}
        return state

    def open(self, grads: Params, state: State, params: Params) -> "Opened":
        """The state for one update, once all three are known to fit each other."""
        base.check_state(self.optimizer, state, {"step", *self.moments, *["remainder"] * self.compensate})
        base.check_alike(params, grads=grads)
        for moment in self.moments:
            found = {name: x["codes"] if isinstance(x, Mapping) else x for name, x in state[moment].items()}
            base.check_alike(params, state=found)
            for name, x in found.items():
                if (self.dtype or not x.is_floating_point()) and x.dtype != (own := self._dtype(moment, params[name])):
                    raise InputError(
                        f"This {self.optimizer} keeps the {moment} of {name!r} in {own}, but the state has {x.dtype}. "
                        "Make the state with its `init`, or give it the moment_dtype that made the state."
                    )
        if self.compensate:
            base.check_alike(_compensable(params), remainder=state["remainder"])
        if differentiating() and (self.dtype == torch.int8 or self.compensate):
            option = "compensate=True" if self.compensate else "moment_dtype=torch.int8"
            raise InputError(f"With {option} the state holds integers, which have no derivative. Leave it out.")
        return Opened(self, state, params)

    def _dtype(self, moment: str, p: Tensor) -> torch.dtype:
        if self.dtype != torch.int8:
            return self.dtype or at_least_float32(p.dtype)
        return torch.bfloat16 if not fits_blocks(p.shape) else torch.uint8 if moment == "square" else torch.int8

    def _zeros(self, moment: str, p: Tensor) -> Stored:
        zeros = torch.zeros_like(p, dtype=self._dtype(moment, p))
        if zeros.is_floating_point():
            return zeros
        own = local_rows(zeros)
        exponents = own.new_zeros((*own.shape[:-1], own.shape[-1] // BLOCK), dtype=torch.uint8)
        return {"codes": zeros, "exponents": as_rows_of(p, exponents)}

    def _put_away(self, stored: Stored) -> Stored:
        if self.offload and transforms_active():
            raise InputError("Offloaded state cannot go through vmap, grad or jvp. Leave out offload=True.")
        return tree_map(to_host, stored) if self.offload else stored


class Opened:
    """One update's reads and writes. Each parameter's are done before the next one's begin."""

    def __init__(self, storage: Storage, state: State, params: Params) -> None:
        self._storage, self._old, self._params = storage, state, params
        self._new: State = {key: {} for key in (*storage.moments, *["remainder"] * storage.compensate)}
        self._bits: dict[str, Tensor] = {}  # of the latest parameter only

    def read(self, moment: str, name: str) -> Tensor:
        """In at least float32, beside its parameter."""
        stored = self._fetched(moment, name)
        if isinstance(stored, Tensor):
            return base.widen(stored)
        return as_rows_of(self._params[name], dequantised(local_rows(stored["codes"]), local_rows(stored["exponents"])))

    def write(self, moment: str, name: str, value: Tensor) -> None:
        """In the form that it had."""
        old, p = self._old[moment][name], self._params[name]
        stored: Stored = value
        if not isinstance(old, Tensor):
            rows = local_rows(value, p)
            codes, exponents = quantised(rows, old["codes"].dtype, self._noise(moment, name, rows.shape))
            stored = {"codes": as_rows_of(p, codes), "exponents": as_rows_of(p, exponents)}
        elif old.dtype in HALVES:
            rows = local_rows(value, p)
            stored = as_rows_of(p, rounded(rows, old.dtype, self._noise(moment, name, rows.shape)))
        self._new[moment][name] = self._storage._put_away(stored)

    def finished(self, name: str, update: Tensor) -> Tensor:
        """With compensation, the part of the update and the remainder that the parameter can hold."""
        if name not in self._old.get("remainder", ()):
            return update
        p, remainder = self._params[name], self._fetched("remainder", name)
        weight, remainder, update = (local_rows(x, p) for x in (p.detach(), remainder, update.float()))
        update, remainder = compensated(weight, remainder, update, self._noise("remainder", name, weight.shape))
        self._new["remainder"][name] = self._storage._put_away(as_rows_of(p, remainder))
        return as_rows_of(p, update)

    def state(self) -> State:
        return {"step": self._old["step"] + 1, **self._new}

    def _fetched(self, key: str, name: str) -> Any:
        stored, device = self._old[key][name], self._params[name].device
        return tree_map(lambda x: to_device(x, device), stored) if self._storage.offload else stored

    @functools.cached_property
    def _key(self) -> Tensor:
        return hashed(self._storage.seed, self._old["step"])

    def _noise(self, use: str, name: str, shape: torch.Size) -> Tensor:
        if name not in self._bits:
            self._bits = {name: random_bits(self._key, name, shape, first_row(self._params[name]))}
        return noise_for(use, self._bits[name])


def _compensable(params: Params) -> Params:
    return {name: params[name] for name in sorted(params) if params[name].dtype == torch.bfloat16}
