"""Everything that a train step changes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import parallel
from layers._core import AttributeKey, Params, at_least_float32, nf4, register_pytree_node, some
from zoo._errors import InputError, warn
from zoo._models.matrices import has_no_gradient
from zoo._models.score_head import SCORE
from zoo._patterns import Patterns, matching
from zoo._training.step.balance import biases_in
from zoo.optim import Optimizer

_FIELDS = "params", "opt_state", "step", "seed"


class TrainState:
    """A pytree of parameters, optimizer state, the number of steps taken and the run's seed (both int64 tensors []).

    >>> state = TrainState.create({"w": torch.ones(3)}, optim.sgd(0.1))
    >>> state.params, int(state.step)
    ({'w': tensor([1., 1., 1.])}, 0)
    """

    params: Params
    opt_state: Any
    step: Tensor
    seed: Tensor
    frozen: tuple[str, ...]  # the names of the parameters that a step leaves alone; static

    def __init__(
        self, params: Params, opt_state: Any, step: Tensor, seed: Tensor, frozen: tuple[str, ...] = ()
    ) -> None:
        self.__dict__.update(params=params, opt_state=opt_state, step=step, seed=seed, frozen=tuple(sorted(frozen)))

    @classmethod
    def create(
        cls,
        params: Mapping[str, Tensor],
        optimizer: Optimizer,
        *,
        seed: int = 0,
        mesh: Any = None,
        freeze: Patterns = (),
    ) -> "TrainState":
        """The state before the first step. It shares memory with `params`, unless `mesh` shards them.

        Parameters whose names fit a pattern in `freeze`, such as "embed.*", get no gradient and no optimizer state.
        Nor does the balancing bias of experts, which is kept in float32. Unless it is frozen, a step moves it.
        """
        if not isinstance(params, Mapping) or not params:
            raise TypeError(f"params must be a dict of one or more tensors, got {type(params).__name__}.")
        if not -(2**63) <= seed < 2**63:
            raise InputError(f"seed is {seed}, beyond the limit of int64. Choose a smaller one.")
        own = {name: value.detach() for name, value in params.items()}
        own |= {name: own[name].to(at_least_float32(own[name].dtype)) for name in biases_in(own)}
        own = own if mesh is None else parallel.shard(own, mesh)
        device = next(iter(own.values())).device
        patterns = [freeze] if isinstance(freeze, str) else list(freeze)
        frozen = matching(patterns, own, "parameter")
        trained = {name: value for name, value in own.items() if name not in frozen and not has_no_gradient(name, own)}
        if not trained:
            raise InputError(f"Freezing {freeze!r} leaves no parameter to train.")
        if packed := [name for name, value in trained.items() if nf4.is_packed(value)]:
            raise InputError(
                f"Weights in 4 bits cannot be trained: {some(packed)}. Add adapters with zoo.lora.add, and pass "
                'freeze=["*", "!*.lora_?"].'
            )
        if SCORE in frozen and not any("score" in pattern for pattern in patterns):
            warn('freeze has the head for scores too. To train it, add "!score.*"; to keep it frozen, add "score.*".')
        step, seed_tensor = (torch.full((), n, dtype=torch.int64, device=device) for n in (0, seed))
        return cls(own, optimizer.init(trained), step, seed_tensor, tuple(frozen))

    def replace(self, **fields: Any) -> "TrainState":
        """A state with some fields changed."""
        return TrainState(**{name: getattr(self, name) for name in (*_FIELDS, "frozen")} | fields)

    def _give_up(self) -> None:
        self.__dict__.clear()

    def __getattr__(self, name: str) -> Any:
        if name in (*_FIELDS, "frozen"):
            raise RuntimeError(
                "This TrainState was donated to a step, which overwrote it. Use the state that the step returned, "
                "or make the step with donate=False."
            )
        raise AttributeError(f"TrainState has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A TrainState does not change. Use state.replace({name}=...).")

    def __repr__(self) -> str:
        if not self.__dict__:
            return "TrainState(donated)"
        return f"TrainState(step={self.step}, {sum(x.numel() for x in self.params.values()):,} parameters)"


register_pytree_node(
    TrainState,
    lambda state: ([getattr(state, name) for name in _FIELDS], state.frozen),
    lambda values, frozen: TrainState(**dict(zip(_FIELDS, values, strict=True)), frozen=frozen),
    flatten_with_keys_fn=lambda state: ([(AttributeKey(name), getattr(state, name)) for name in _FIELDS], state.frozen),
)
