"""The norm of each row's gradient, in one backward pass that keeps no gradient of a large matrix.

The model runs under `vmap`, a row at a time as it sees it, so no module needs to know which tokens are whose. Small
parameters get each row's gradient as usual. Matrices report their norms from where they are used (`taps.py`).
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import layers
import parallel
from layers import Context
from layers._core import (
    NO_TARGET,
    Params,
    at_least_float32,
    check_params,
    differentiating,
    forward_mode_active,
    head_norms,
    needs_gradient,
    point_to_seeded_draws,
    some,
)
from parallel._internal import as_mesh
from zoo._errors import InputError, warn
from zoo._models.batch import Batch
from zoo._models.losses import checked, total_loss
from zoo._models.matrices import has_no_gradient
from zoo._models.model import Model, as_model
from zoo._patterns import Patterns, matching
from zoo._privacy.taps import Axes, Probe, by_id, listening, sum_of_squares
from zoo._privacy.uses import Site, Uses, uses_in

_NEGLIGIBLE = 1 << 26  # elements of gradients that are kept for each row


def per_example_norms(
    model: Model | nn.Module, params: Mapping[str, Tensor], batch: Batch, mesh: Any = None, *, freeze: Patterns = ()
) -> Tensor:
    """For each row [...], the norm of the gradient of `loss` on that row alone. It costs about one gradient.

    Parameters whose names fit a pattern in `freeze` are left out, as in `TrainState.create`.

    >>> model = Model(preset("tiny"))
    >>> per_example_norms(model, model.init(), Batch.from_tokens(torch.arange(64).view(4, 16))).shape
    torch.Size([4])
    """
    model, shape = as_model(model), checked(batch).tokens.shape
    if not isinstance(batch, Batch):
        raise TypeError("per_example_norms takes a zoo.Batch with one example in each row, and Groups pack several.")
    check_params(model._module, params)
    if torch.compiler.is_dynamo_compiling():
        raise RuntimeError("torch.compile cannot trace per_example_norms. Use parallel.jit.")
    if forward_mode_active() or (differentiating() and needs_gradient(*params.values())):
        raise RuntimeError(
            "per_example_norms has no derivative. Detach the parameters, or take the norms of vmap(grad(zoo.loss))."
        )
    rows = Batch(*(x.expand(shape).reshape(-1, shape[-1]) for x in batch))
    return norms_and_losses(model, params, rows, mesh, matching(freeze, params, "parameter"))[0].view(shape[:-1])


def norms_and_losses(
    model: Model, params: Mapping[str, Tensor], batch: Batch, mesh: Any, frozen: Any
) -> tuple[Tensor, Tensor]:
    """Both [B], of each row's mean loss, for a batch [B, T]."""
    whole = {name: x.detach() for name, x in parallel.gather(dict(params)).items()}
    trained = [n for n, x in whole.items() if x.is_floating_point() and not (n in frozen or has_no_gradient(n, whole))]
    if not trained:
        raise InputError("freeze leaves no parameter that has a gradient.")
    sizes = {} if mesh is None else as_mesh(mesh).shape
    axes = tuple(name for name, size in sizes.items() if name != "data" and size > 1)
    uses = uses_in(model._current(), whole, batch.tokens[:1], model._dtype(whole), trained)
    if axes:  # the ranks must add up a row's gradient for the head, and so it has to leave the head's operator
        uses = Uses(uses.once)
    plan = _Plan(
        {name: uses.once[name] for name in sorted(trained) if name in uses.once},
        [name for name in sorted(trained) if name not in uses.once and name != uses.head],
        uses.head,
        uses.head in trained,
        uses.tied if uses.head in trained else None,
        axes,
    )
    _warn_of_kept(plan.kept, whole, -(-len(batch.tokens) // sizes.get("data", 1)))

    def of_rows(model: Model, rows: Batch) -> tuple[Tensor, ...]:
        tokens, targets, segments, positions = rows
        local = functools.partial(_of_row, plan)
        return model._on_ranks(local, whole, tokens, segments, mesh, None, positions, targets, False)[:, 0].unbind(-1)

    # Each row's `vjp` turns gradients on for itself. Without this, an eager backward pass would be recorded too.
    with torch.no_grad():
        squares, totals = each_row(of_rows, model, batch, mesh)
    # A row without targets has the loss 0, even where a module makes NaN of a row that is all padding.
    counts = (batch.targets != NO_TARGET).sum(-1)
    return torch.where(counts > 0, squares.clamp(min=0).sqrt() / counts, 0), torch.where(counts > 0, totals / counts, 0)


def each_row(f: Callable[..., tuple[Tensor, ...]], model: Model, batch: Batch, mesh: Any) -> list[Tensor]:
    """`f(model, rows)` under `vmap`, with one row for each rank along "data". Each result [rows] comes back as [B]."""
    count, ranks = len(batch.tokens), 1 if mesh is None else as_mesh(mesh).shape.get("data", 1)
    filled = (torch.cat([x, x[:1].expand(-count % ranks, -1)]) for x in batch)  # padding might give NaN
    groups = Batch(*(x.unflatten(0, (-1, ranks)) for x in filled))
    firsts = torch.arange(len(groups.tokens), device=groups.tokens.device) * groups.tokens[0].numel()
    try:
        results = torch.vmap(lambda rows, first: f(model._from_place(first), rows))(groups, firsts)
    except RuntimeError as error:
        point_to_seeded_draws(error, "For per-example norms, the model")
        raise
    return [y.flatten()[:count] for y in results]


class _Plan(NamedTuple):
    probed: dict[str, Site]
    kept: list[str]  # each row's gradient is made for these
    head: str | None  # as in `Uses`
    trains_head: bool
    tied: Site | None
    axes: Axes


class _Shift(NamedTuple):
    """A listener. The gradient for `zeros` is that for the layer's result."""

    zeros: Tensor

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        return y + self.zeros.to(y.dtype)


def _of_row(
    plan: _Plan, module: nn.Module, params: Params, context: Context, tokens: Tensor, targets: Tensor
) -> Tensor:
    """From a rank's tokens [1, t] of a row: the whole row's squared norm and loss, repeated as [1, t, 2]."""
    wide, softcaps = at_least_float32(context.dtype), []

    def forward(probes: Tensor, kept: Params, shift: Tensor) -> Tensor:
        pairs = zip(plan.probed.values(), probes.unbind(), strict=True)
        listeners: dict[Site, Any] = {site: Probe(probe, plan.axes) for site, probe in pairs}
        listeners |= {plan.tied: _Shift(shift)} if plan.tied else {}
        output = layers.apply(listening(module, listeners), params | kept, tokens, context)
        if plan.head is None:
            return total_loss(output, targets)
        softcaps.append(output.softcap)
        return output.hidden

    probes = tokens.new_zeros(len(plan.probed), dtype=wide)
    shift = probes.new_zeros((*tokens.shape, params[plan.head].shape[1]) if plan.head and plan.tied else 0)
    result, pull = torch.func.vjp(forward, probes, {name: params[name] for name in plan.kept}, shift)[:2]
    if plan.head is None:
        total, cotangent, square = result, torch.ones_like(result), probes.new_zeros(())
    else:
        ids = tokens[0].long().sort().values if plan.tied else targets[0, :0].long()
        total, cotangent, square, of_ids = head_norms(
            result[0], params[plan.head], targets[0].long(), ids, softcaps[0], not plan.trains_head
        )
    squares, kept, dembedded = pull(cotangent.view_as(result), retain_graph=False, create_graph=False)
    if plan.tied:  # |head + lookup|², where the lookup's gradient has only the rows of the tokens
        lookup = by_id(dembedded[0], tokens[0].long())
        square = square + (lookup * (lookup + 2 * of_ids)).sum()
    if plan.axes:
        total, kept = parallel.psum((total, kept), plan.axes)
    square = sum(map(sum_of_squares, kept.values()), square + squares.sum())
    return torch.stack([square.to(wide), total.to(wide)]).expand(*tokens.shape, 2)


def _warn_of_kept(names: list[str], params: Params, rows: int) -> None:
    size = rows * sum(params[name].numel() for name in names)
    if size > max(_NEGLIGIBLE, 2 * sum(x.numel() for x in params.values())):
        warn(
            f"The norms need each row's own gradient for {some(sorted(names, key=lambda n: -params[n].numel()))}: "
            f"{size:,} numbers. That is so for a weight that is read directly or used twice, and for the head on a "
            "mesh that splits rows. Use fewer rows at once, or freeze these."
        )
