"""The Gaussian mechanism of DP-SGD (Abadi et al., arXiv:1607.00133): clip each row's gradient, add up, add noise.

The clipped sum is the gradient of a weighted loss, so it takes a second pass and no row's own gradient. The loss that
is reported goes through the same mechanism, so that every metric is covered by the same epsilon.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import layers
import parallel
from layers import Context, random
from layers._core import NO_TARGET, Params, RoutedLogits, at_least_float32, normal_rows
from parallel._internal import as_rows_of, first_row, local_rows, placed_like
from zoo._errors import warn
from zoo._models.batch import Batch
from zoo._models.losses import each_loss
from zoo._models.model import Model
from zoo._privacy.norms import each_row, norms_and_losses
from zoo._training.step.api import Metrics, Recipe, trained_in, updated_state
from zoo._training.step.state import TrainState
from zoo.optim import global_norm

SAMPLING, NOISE, DROPOUT = range(3)  # what a step draws
_LOSS_BOUND = 6.0  # nats. A row's loss is clamped to twice this, and enters the sum less this.
_LOSS_NOISE = 10  # times the gradient's noise multiplier, which costs next to no privacy


class Mechanism(NamedTuple):
    batch_size: int  # the expected one. The true one is secret, so it cannot be the divisor.
    clip: float
    noise_multiplier: float

    @property
    def joint_multiplier(self) -> float:
        """Of the gradient and the loss as one Gaussian query, which they are, since they share their sample."""
        return self.noise_multiplier / (1 + _LOSS_NOISE**-2) ** 0.5


class Sums(NamedTuple):
    """Over a step's rows so far."""

    grads: Params
    loss: Tensor

    @staticmethod
    def zeros(state: TrainState) -> "Sums":
        grads = {name: torch.zeros_like(x, dtype=at_least_float32(x.dtype)) for name, x in trained_in(state).items()}
        return Sums(grads, torch.zeros((), device=state.step.device))


def seed_for(use: int, state: TrainState) -> Tensor:
    """Not from `state.seed`, which is easy to guess, and which messages show."""
    return random.fold_in(random.fold_in(state.opt_state[0]["secret"], use), state.step)


def add_part(recipe: Recipe, clip: float, sums: Sums, state: TrainState, batch: Batch, number: Tensor) -> Sums:
    """`sums` and the clipped gradients of the rows [B, T] of the step's part with this `number` []."""
    params = trained_in(state)
    model = recipe.model_for(state.params, random.fold_in(seed_for(DROPOUT, state), number))
    norms, losses = norms_and_losses(model, state.params, batch, recipe.mesh, state.frozen)
    counts = (batch.targets != NO_TARGET).sum(-1)
    counted = norms.isfinite() & losses.isfinite() & (counts > 0)
    weights = torch.where(counted, clip / norms.clamp(min=clip) / counts, 0)
    # A NaN would spoil the sum even with no weight, and so give its row away. A module may make one of padding too.
    # So a row that does not count is replaced by one that does.
    batch = Batch(*(torch.where(counted[:, None], x, x[counted.int().argmax(0, keepdim=True)]) for x in batch))
    frozen = parallel.gather({name: x for name, x in state.params.items() if name not in params})

    def objective(whole: Params) -> Tensor:
        def of_rows(model: Model, rows: Batch) -> tuple[Tensor]:
            tokens, targets, segments, positions = rows
            given = whole | frozen, tokens, segments, recipe.mesh, None, positions, targets
            return (model._on_ranks(_token_losses, *given, summed=False).sum(-1),)

        # A user's module might mix its rows, and under `vmap` it cannot.
        is_ours = getattr(model._module, "_is_constant", False)
        (totals,) = of_rows(model, batch) if is_ours else each_row(of_rows, model, batch, recipe.mesh)
        return (totals * weights).sum()

    grads = torch.func.grad(objective)(parallel.gather(params))
    # Sorted, so that no rank's order of names changes the order of the collectives.
    grads, any_row = {name: placed_like(grads[name], params[name]) for name in sorted(params)}, counted.any()
    kept = {name: as_rows_of(x, torch.where(any_row, local_rows(x), 0)) for name, x in grads.items()}
    grads = {name: sums.grads[name] + kept[name] for name in params}
    centred = torch.where(counted, losses.clamp(0, 2 * _LOSS_BOUND) - _LOSS_BOUND, 0)
    return Sums(grads, sums.loss + centred.sum().float())


def _token_losses(module: nn.Module, params: Params, context: Context, tokens: Tensor, targets: Tensor) -> Tensor:
    output = layers.apply(module, params, tokens, context)
    if "loss" in context.aux or (isinstance(output, RoutedLogits) and output.balancing):
        warn("A private step trains on the cross-entropy alone, without a balancing loss or one that is sown.")
    return each_loss(output, targets)


def finish(recipe: Recipe, mechanism: Mechanism, state: TrainState, sums: Sums) -> tuple[TrainState, Metrics]:
    """The noise, and the update. Whatever follows the noise may read only what has it."""
    batch_size, clip, multiplier = mechanism
    seeds = random.split(seed_for(NOISE, state), len(sums.grads) + 1)
    order = {name: n for n, name in enumerate(sorted(sums.grads))}
    grads = {name: _with_noise(x, multiplier * clip, seeds[order[name]]) / batch_size for name, x in sums.grads.items()}
    loss = _with_noise(sums.loss, _LOSS_NOISE * multiplier * _LOSS_BOUND, seeds[-1]) / batch_size + _LOSS_BOUND
    metrics = parallel.gather({"loss": loss, "grad_norm": global_norm(grads)})
    new = updated_state(recipe.optimizer, state, grads, metrics, {})
    ledger, own = new.opt_state
    return new.replace(opt_state=(ledger | {"steps": ledger["steps"] + 1}, own)), metrics


def _with_noise(x: Tensor, deviation: float, seed: Tensor) -> Tensor:
    """Each element gets its noise once, and the same on any mesh."""
    rows = local_rows(x)
    noise = normal_rows(seed, first_row(x), rows.shape or (1,), rows.dtype).view(rows.shape)
    return as_rows_of(x, rows + deviation * noise)
