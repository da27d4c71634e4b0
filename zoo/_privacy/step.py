"""A train step with differential privacy. It owns the sampling and the seed, so that its epsilon is true."""

import functools
import math
import secrets
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

import parallel
from layers._core import Params
from parallel._internal import Channel, agree, as_mesh
from zoo._data.pack.base import Batches
from zoo._errors import InputError, warn
from zoo._models.dropout import check_dropout
from zoo._models.losses import next_token_loss
from zoo._models.model import Model, as_model
from zoo._patterns import Patterns
from zoo._privacy.mechanism import SAMPLING, Mechanism, Sums, add_part, finish, seed_for
from zoo._privacy.sampling import PoissonSampler
from zoo._training.checkpoint.ranks import on_rank_zero
from zoo._training.run.prefetch import to_device
from zoo._training.step.api import Metrics, Recipe, TrainStep, for_gpu
from zoo._training.step.balance import biases_in
from zoo._training.step.state import TrainState
from zoo.optim import Optimizer, chain


def private_step(
    model: Model | nn.Module,
    optimizer: Optimizer,
    data: Batches,
    mesh: Any = None,
    *,
    batch_size: int,
    clip: float,
    noise_multiplier: float,
    donate: bool = False,
    compile: bool | Literal["trace"] = True,
    dropout: float = 0.0,
    lora_dropout: float = 0.0,
) -> "PrivateStep":
    """`step(state) -> (state, metrics)`: DP-SGD, with any optimizer, that protects each document of `data`.

    Make the state with `step.init`, and run `zoo.train(step, state, None, steps=...)`. The metrics are "loss" and
    "grad_norm", both with noise. The other arguments are `train_step`'s; `remat` and the precision are the model's.

    Args:
        data: from `batches(..., pack=False)`. The step takes its documents and its buckets, but not its order.
        batch_size: how many documents a step draws on average. It runs them in parts of the buckets' shapes.
        clip: the largest norm of one document's gradient, which is that of its mean loss.
        noise_multiplier: the noise's standard deviation, over `clip`.

    >>> model = Model(preset("tiny"))
    >>> data = batches(["one", "two", "three"], Tokenizer.bytes(), parallel.Buckets([8]), pack=False)
    >>> step = private_step(model, optim.adamw(1e-3), data, batch_size=1, clip=1, noise_multiplier=1, compile=False)
    >>> sorted(step(step.init(model.init()))[1])
    ['grad_norm', 'loss']
    """
    for name, value in ("clip", clip), ("noise_multiplier", noise_multiplier):
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise InputError(f"{name} must be a positive number, got {value!r}.")
    model, mesh = as_model(model), None if mesh is None else as_mesh(mesh)
    if model._options["precision"] == "float8":
        raise InputError('float8 scales all rows by their largest value, so one would affect another. Use "bfloat16".')
    check_dropout(model._module, *(rates := (dropout, lora_dropout)))
    sampler, mechanism = PoissonSampler(data, batch_size), Mechanism(batch_size, float(clip), float(noise_multiplier))
    optimizer = chain(_ledger(sampler.rate, mechanism.noise_multiplier, mesh), optimizer)
    recipe = Recipe(model, for_gpu(model), optimizer, mesh, next_token_loss, 1, None, rates)
    return PrivateStep(recipe, _InParts(recipe, sampler, mechanism, donate, compile), donate, compile, False)


def _ledger(rate: float, noise_multiplier: float, mesh: Any) -> Optimizer:
    """Keeps the secret seed and what epsilon depends on in the optimizer's state, so that checkpoints have them."""

    def init(params: Params) -> dict[str, Tensor]:
        device = next(iter(params.values())).device
        privacy = torch.tensor([rate, noise_multiplier], dtype=torch.float64, device=device)
        secret = on_rank_zero(Channel(mesh), lambda: secrets.randbits(64) - 2**63)
        return {
            "privacy": privacy,
            "secret": torch.tensor(secret, device=device),
            "steps": torch.tensor(0, device=device),
        }

    return Optimizer(init, lambda grads, state, params: (grads, state))


class _InParts:
    """The number of parts differs between steps, so their loop runs on the host, around two compiled functions."""

    def __init__(
        self, recipe: Recipe, sampler: PoissonSampler, mechanism: Mechanism, donate: bool, compile: Any
    ) -> None:
        self.sampler, self.mechanism = sampler, mechanism
        self._add: Any = functools.partial(add_part, recipe, mechanism.clip)
        self._finish: Any = functools.partial(finish, recipe, mechanism)
        if compile:
            self._add = parallel.jit(self._add, donate=0, compile=compile)
            self._finish = parallel.jit(self._finish, donate=0 if donate else (), compile=compile)

    @property
    def compiles(self) -> int:
        return self._add.compiles + self._finish.compiles

    @property
    def reasons(self) -> tuple[str, ...]:
        return *self._add.reasons, *self._finish.reasons

    def __call__(self, state: TrainState, batch: None) -> tuple[TrainState, Metrics]:
        self._check(state)
        sums, device = Sums.zeros(state), state.step.device
        for n, part in enumerate(self.sampler.parts(seed_for(SAMPLING, state))):
            sums = self._add(sums, state, to_device(part, device), torch.full((), n, device=device))
        return self._finish(state, sums)

    def _check(self, state: TrainState) -> None:
        ledger = state.opt_state[0] if isinstance(state.opt_state, tuple) and state.opt_state else None
        if not isinstance(ledger, dict) or "privacy" not in ledger:
            raise InputError(
                "A private step needs a secret seed, since whoever guesses it can subtract the noise. Make the state "
                "with step.init(params)."
            )
        if (old := ledger["privacy"].tolist()) != (new := [self.sampler.rate, self.mechanism.noise_multiplier]):
            raise InputError(
                f"This state was trained with a sampling rate of {old[0]:g} and a noise_multiplier of {old[1]:g}, and "
                f"this step has {new[0]:g} and {new[1]:g}. Its epsilon would be wrong. Use the same as before."
            )
        if int(ledger["steps"]) != int(state.step):
            raise InputError(
                f"This state has taken {int(ledger['steps'])} private steps, but state.step is {int(state.step)}. That "
                "would repeat noise or miscount epsilon. Leave state.step to the step."
            )


class PrivateStep(TrainStep):
    """What `private_step` returns. It also has all that a `train_step` has, such as `evaluate`."""

    _draws_its_batches = True

    def init(self, params: Mapping[str, Tensor], *, freeze: Patterns = ()) -> TrainState:
        """As `TrainState.create`, with the step's optimizer and mesh, and a secret seed from the operating system."""
        if self._mesh is not None:
            agree(self._mesh, self._identity())
        state = TrainState.create(params, self._optimizer, mesh=self._mesh, freeze=freeze)
        if set(biases_in(state.params)) - set(state.frozen):
            warn("A private step leaves the experts' balancing biases as they are, since their loads have no noise.")
        return state

    def __call__(self, state: TrainState, batch: None = None) -> tuple[TrainState, Metrics]:
        """The state after one step on documents that it draws itself, and the metrics of the step."""
        if batch is not None:
            raise InputError("A private step draws its own documents, or its epsilon would not hold. Call step(state).")
        return super().__call__(state, None)

    def epsilon(self, steps: int | Tensor, delta: float) -> float:
        """An upper bound on ε after so many steps, for adding or removing a document, by an accountant of Opacus."""
        if not 0 < delta < 1 or steps < 0 or steps != int(steps):
            raise InputError(f"epsilon needs a whole number of steps and 0 < delta < 1, got {steps} and {delta}.")
        try:
            from opacus.accountants import PRVAccountant, RDPAccountant
        except ImportError as error:
            raise ImportError("The accounting needs Opacus. Install it: pip install 'funczoo[privacy]'") from error
        # The tighter one's rounding errors grow with the steps, and make epsilon too small once they come near delta.
        accountant = PRVAccountant() if delta >= 1e-14 * max(int(steps), 100) else RDPAccountant()
        accountant.history = [(self._step.mechanism.joint_multiplier, self._step.sampler.rate, int(steps))]
        return max(float(accountant.get_epsilon(delta)), 0.0) if steps else 0.0

    def _identity(self) -> dict[str, Any]:
        batch_size, _, noise_multiplier = self._step.mechanism
        own = {"the data": self._step.sampler.identity, "batch_size": batch_size, "noise_multiplier": noise_multiplier}
        return super()._identity() | own
