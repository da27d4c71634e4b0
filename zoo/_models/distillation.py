"""A model beside a teacher or reference: the distillation loss, and any measure of each token from their heads."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import layers
import parallel
from layers import Context, Logits
from layers._core import Params, Remat, check_divergence, check_params, needs_gradient
from zoo._errors import InputError
from zoo._models.batch import NO_TARGET
from zoo._models.losses import AnyBatch, _count, _run, loads_of, with_extras
from zoo._models.model import Finish, Model, _check_shared_prompts, as_model


def distillation_loss(
    teacher: Model | nn.Module,
    teacher_params: Mapping[str, Tensor],
    *,
    temperature: float = 1.0,
    beta: float = 0.0,
    vocab_size: int | None = None,
) -> Callable[..., tuple[Tensor, Tensor, dict[str, Tensor]]]:
    """A loss for `train_step`: the divergence from a frozen teacher's predictions, at each token that has a target.

    It is TRL's, and like that is not multiplied by the temperature's square. The experts' balancing loss and whatever
    the student sows are added as in `next_token_loss`, and the metric "divergence" is then the rest.

    Args:
        teacher_params: may be sharded, and in any dtype. They are no part of the state.
        beta: 0 is KL(teacher ‖ student), 1 is KL(student ‖ teacher), and between lies the generalized Jensen-Shannon
            divergence.
        vocab_size: compare only so many tokens, for heads that pad one tokenizer's vocabulary to different sizes.

    >>> model = Model(preset("tiny"))
    >>> loss = distillation_loss(model, model.init(seed=1))
    >>> loss(model, model.init(seed=1), Batch.from_tokens(torch.arange(64)))
    (tensor(0.), tensor(63), {})
    """
    check_divergence(beta, temperature)
    if vocab_size is not None and (type(vocab_size) is not int or vocab_size < 1):
        raise ValueError(f"vocab_size must be a positive whole number or None, got {vocab_size!r}.")
    check_frozen("teacher", frozen := as_model(teacher), teacher_params, teacher_params)
    weights = detached(teacher_params)

    def finish(student: Logits, taught: Logits, targets: Tensor) -> list[Tensor]:
        p, q = _on_one_vocabulary(taught, student, vocab_size)
        return [p.total_divergence(q, targets != NO_TARGET, beta=beta, temperature=temperature), *loads_of(student)]

    def distillation(
        model: Model | nn.Module, params: Mapping[str, Tensor], batch: AnyBatch, *, mesh: Any = None, seed: Any = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        (divergence, *loads), aux = _run(finish, _Beside(model, (frozen, weights)), params, batch, mesh, with_aux=True)
        total, metrics = with_extras(divergence, count := _count(batch), loads, aux, params)
        if "divergence" in metrics:
            raise InputError("The loss reports 'divergence' itself. Sow it under another name.")
        return total, count, metrics if total is divergence else {"divergence": divergence, **metrics}

    distillation._without_extras = "divergence"  # type: ignore[attr-defined]
    return distillation


def map_logits(
    f: Callable[..., Any],
    model: Model | nn.Module,
    params: Mapping[str, Tensor],
    batch: AnyBatch,
    mesh: Any = None,
    *,
    reference: tuple[Model | nn.Module, Mapping[str, Tensor]] | None = None,
) -> Any:
    """`f(logits, targets)` of the model's `layers.Logits`, for a tensor [..., T] or a pytree of such, from one run.

    On a mesh f gets each rank's tokens, so it must treat each token alone. With `reference=(model, params)` it is
    `f(logits, reference_logits, targets)`. The reference has no dropout, and keeps nothing for a backward pass unless
    its parameters are differentiated.

    >>> model, batch = Model(preset("tiny")), Batch.from_tokens(torch.arange(64))
    >>> def measures(logits, reference, targets):
    ...     return logits.token_entropies(), logits.token_divergences(reference)
    >>> entropy, kl = map_logits(measures, model, model.init(0), batch, reference=(model, model.init(1)))
    >>> entropy.shape, kl.shape
    (torch.Size([64]), torch.Size([64]))
    """
    if reference is not None and not (isinstance(reference, tuple) and len(reference) == 2):
        raise TypeError(f"reference must be a pair (model, params), got {type(reference).__name__}.")
    other = None if reference is None else (as_model(reference[0]), reference[1])
    return _run(f, _Beside(model, other), params, batch, mesh, summed=False)


class _Beside(Model):
    """Stands for `model` in a loss, and runs `other` on each rank's tokens too, so that no hidden state travels.

    Its `Finish` takes the logits of one or both, and the targets.
    """

    def __init__(self, model: Model | nn.Module, other: tuple[Model, Mapping[str, Tensor]] | None) -> None:
        self._model, self._other = as_model(model), other
        self._module, self._original, self._options = self._model._module, self._model._original, self._model._options

    def _run(  # type: ignore[override]
        self, finish: Finish, params: Params, tokens: Tensor, *rest: Any, with_aux: bool = False, **how: Any
    ) -> Any:
        if self._other:
            check_frozen("teacher or reference", *self._other, params)
        others = [_follower(*self._other, self._model, tokens.shape[-1])] if self._other else []

        def local(module: nn.Module, params: Params, context: Context, tokens: Tensor, targets: Tensor) -> Any:
            # The other goes first, so that its blocks' work is over before the model's activations pile up.
            theirs = [_lazy(run(tokens, context)) for run in others]
            result = finish(_lazy(layers.apply(module, params, tokens, context)), *theirs, targets)
            return (result, dict(sorted(context.aux.items()))) if with_aux else result

        return self._model._on_ranks(local, params, tokens, *rest, **how)


def _follower(other: Model, params: Mapping[str, Tensor], leader: Model, length: int) -> Callable[..., Any]:
    """`other` as a function of the tokens and the context that a rank has for `leader`, in rows of `length`."""
    own, given = other._options, leader._options
    for name, default in ("layout", None), ("strategy", "auto"):
        if own[name] not in (default, given[name]):
            raise ValueError(
                f"A teacher or reference runs with the model's {name}, {given[name]!r}, but its own is {own[name]!r}. "
                "Leave its own out."
            )
    module, whole = other._current(), {name: params[name] for name in sorted(params)}
    whole = whole if (under_dynamo := torch.compiler.is_dynamo_compiling()) else parallel.gather(whole)
    if own["precision"] is None and given["precision"] in ("bfloat16", "float8"):  # as in any step on a GPU
        other = other.with_options(precision="bfloat16")
    is_trained = not under_dynamo and needs_gradient(*whole.values())  # either policy gives the same gradient
    remat = own["remat"] if is_trained else frozen_policy(own["remat"], given["remat"])
    changes: dict[str, Any] = {"dtype": other._dtype(whole), "remat": remat}

    def run(tokens: Tensor, context: Context) -> Any:
        if context._offsets is not None:
            _check_shared_prompts(module, length)
        return layers.apply(module, whole, tokens, dataclasses.replace(context, aux={}, **changes))

    return run


def check_frozen(role: str, model: Model, params: Mapping[str, Tensor], beside: Mapping[str, Tensor]) -> None:
    """That `params` fit the model, and lie where those `beside` them do."""
    try:
        check_params(model._module, params)
    except ValueError as error:
        raise ValueError(f"The {role}'s {error}") from None
    here, there = ({str(x.device) for x in each.values() if isinstance(x, Tensor)} for each in (beside, params))
    if here and (away := sorted(there - here)):
        raise ValueError(
            f"The {role}'s params are on {away[0]}, and the model's on {min(here)}. A step does not move them, so "
            "load them with the model's device= or mesh=."
        )


def detached(params: Mapping[str, Tensor]) -> Params:
    """Only where it is needed, since a sharded tensor cannot be detached under a transform."""
    return {name: x.detach() if x.requires_grad else x for name, x in params.items()}


def frozen_policy(own: Remat, leaders: Remat) -> Remat:
    """Frozen blocks keep nothing under any policy, but under all except "none" they take long rows in tiles.

    It is not the leader's, since `remat="auto"` counts the blocks that have that.
    """
    return "none" if own == leaders == "none" else "keep_attention" if leaders == "full" else "full"


def _lazy(output: Any) -> Logits:
    if not isinstance(output, Logits):
        raise TypeError("This needs modules that return layers.Logits(hidden, weight), not the logits themselves.")
    return output


def _on_one_vocabulary(teacher: Logits, student: Logits, size: int | None) -> list[Logits]:
    sizes = len(teacher.weight), len(student.weight)
    found = f"The teacher's vocabulary has {sizes[0]} tokens, and the student's {sizes[1]}."
    if size is None and sizes[0] != sizes[1]:
        raise InputError(
            f"{found} If they share a tokenizer and differ only by padding, pass vocab_size={min(sizes)}. Otherwise "
            "choose a teacher with the student's tokenizer."
        )
    if size is not None and size > min(sizes):
        raise InputError(f"{found} So vocab_size can be at most {min(sizes)}, got {size}.")
    return [
        x if size in (None, len(x.weight)) else Logits(x.hidden, x.weight[:size], x.softcap) for x in (teacher, student)
    ]
