"""The next-token loss, and the balancing loss of experts."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from layers import Experts, Logits, Mask
from layers._core import RoutedLogits, at_least_float32, is_balancing_bias
from zoo._errors import InputError
from zoo._models.batch import NO_TARGET, Batch
from zoo._models.groups import Groups
from zoo._models.model import Finish, Model, as_model

AnyBatch = Batch | Groups


def loss(model: Model | nn.Module, params: Mapping[str, Tensor], batch: AnyBatch, mesh: Any = None) -> Tensor:
    """The mean cross-entropy over all the targets of the whole batch, in nats; 0 if there are none.

    >>> model = Model(preset("tiny"))
    >>> round(loss(model, model.init(), Batch.from_tokens(torch.arange(64))).item())
    6
    """
    return _run(total_loss, model, params, batch, mesh) / _count(batch).clamp(min=1)


def token_losses(model: Model | nn.Module, params: Mapping[str, Tensor], batch: AnyBatch, mesh: Any = None) -> Tensor:
    """Each token's cross-entropy [..., T], and 0 where it has no target. All the logits are never held at once.

    >>> model = Model(preset("tiny"))
    >>> token_losses(model, model.init(), Batch.from_tokens(torch.arange(64))).shape
    torch.Size([64])
    """
    return _run(each_loss, model, params, batch, mesh)


def balancing_loss(model: Model | nn.Module, params: Mapping[str, Tensor], batch: AnyBatch, mesh: Any = None) -> Tensor:
    """How unevenly the experts are loaded, over all layers and all tokens but padding: `active_experts` if evenly.

    It runs the model once, without the head. `train_step`'s default loss has it already, times `config.balancing`.

    >>> model = Model(preset("tiny", experts=4, active_experts=2))
    >>> round(balancing_loss(model, model.init(), Batch.from_tokens(torch.arange(64))).item())
    2
    """
    return Experts.balancing_loss(_run(_load, model, params, batch, mesh))


def next_token_loss(
    model: Model | nn.Module, params: Mapping[str, Tensor], batch: AnyBatch, *, mesh: Any = None, seed: Any = None
) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """`train_step`'s default loss, as a sum, a count and metrics, for your own to build on. It needs no seed.

    To the cross-entropy it adds `config.balancing` times the experts' balancing loss, and whatever the model has sown
    as "loss"; the metrics then have each part. All other scalars that were sown are metrics too. So is the load
    [experts] of each layer with a balancing bias, under the name of that bias, which the step moves by it.

    >>> model = Model(preset("tiny"))
    >>> next_token_loss(model, model.init(), Batch.from_tokens(torch.arange(64)))[1:]
    (tensor(63), {})
    """
    (cross_entropy, *loads), aux = _run(_total_and_load, model, params, batch, mesh, with_aux=True)
    total, metrics = with_extras(cross_entropy, count := _count(batch), loads, aux, params)
    return total, count, metrics if total is cross_entropy else {"cross_entropy": cross_entropy, **metrics}


def with_extras(
    total: Tensor, count: Tensor, loads: Sequence[Tensor], aux: Mapping[str, Tensor], params: Mapping[str, Tensor]
) -> tuple[Tensor, dict[str, Tensor]]:
    """A loss's sum with what the model adds to it, and the model's metrics. `loads` are those of `loads_of`."""
    metrics = {name: x for name, x in aux.items() if not x.dim() and name != "loss"}
    metrics |= {name: x for name, x in aux.items() if is_balancing_bias(name, params)}
    if taken := metrics.keys() & {"cross_entropy", "aux_loss", "balancing_loss"}:
        raise InputError(f'The loss reports {min(taken)!r} itself. Sow it under another name, or as "loss" to train.')
    if "loss" in aux:
        if aux["loss"].dim():
            raise InputError(f'Sow one value a token as "loss". Sum over its features, {tuple(aux["loss"].shape)}.')
        total, metrics["aux_loss"] = total + aux["loss"], aux["loss"]
    if loads:
        balance, weighted = (Experts.balancing_loss(load) * count for load in loads)  # the step divides by the count
        total, metrics["balancing_loss"] = total + weighted, balance
    return total, metrics


def _count(batch: AnyBatch) -> Tensor:
    return (batch.targets != NO_TARGET).sum()


def _run(
    finish: Finish,
    model: Model | nn.Module,
    params: Mapping[str, Tensor],
    batch: AnyBatch,
    mesh: Any,
    targets: Tensor | None = None,
    **how: bool,
) -> Any:
    """`targets` [..., T, ...] go to `finish` in place of the batch's."""
    tokens, own, segments, positions = checked(batch)[:4]
    targets, how = own if targets is None else targets, {"summed": finish is not each_loss} | how
    return as_model(model)._run(finish, params, tokens, segments, mesh, mask_of(batch), positions, targets, **how)


def mask_of(batch: AnyBatch) -> Mask | None:
    return batch.mask if isinstance(batch, Groups) else None


def checked(batch: AnyBatch) -> AnyBatch:
    if not isinstance(batch, Batch | Groups):
        raise TypeError(
            "batch must be a zoo.Batch, as from zoo.Batch.from_tokens(tokens), or zoo.Groups, got "
            f"{type(batch).__name__}."
        )
    tokens, targets = batch[:2]
    if targets.shape != tokens.shape:
        raise ValueError(f"targets {tuple(targets.shape)} and tokens {tuple(tokens.shape)} must have one shape.")
    return batch


def each_loss(output: Logits | Tensor, targets: Tensor) -> Tensor:
    if isinstance(output, Logits):
        return output.token_losses(targets)
    logits = output.to(at_least_float32(output.dtype))
    chosen = logits.gather(-1, torch.where(targets == NO_TARGET, 0, targets)[..., None])[..., 0]
    return torch.where(targets == NO_TARGET, 0, logits.logsumexp(-1) - chosen)


def total_loss(output: Logits | Tensor, targets: Tensor) -> Tensor:
    return output.total_loss(targets) if isinstance(output, Logits) else each_loss(output, targets).sum()


def _load(output: Logits | Tensor, targets: Tensor) -> Tensor:
    if not isinstance(output, RoutedLogits):
        raise InputError(
            "The balancing loss needs a decoder with experts, as from preset(..., experts=8), or a module that returns "
            "layers.Experts.balanced(logits, load)."
        )
    return output.load


def _total_and_load(output: Logits | Tensor, targets: Tensor) -> list[Tensor]:
    return [total_loss(output, targets), *loads_of(output)]


def loads_of(output: Logits | Tensor) -> list[Tensor]:
    if not isinstance(output, RoutedLogits):
        return []
    # Only sums leave a mesh, so the weight travels in a second load. The loss is linear in its first row.
    chosen, probabilities = output.load
    return [output.load, torch.stack([chosen * output.balancing, probabilities])]
