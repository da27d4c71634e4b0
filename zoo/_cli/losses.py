"""`--dpo` and `--teacher`: the losses that compare the model with a frozen one."""

import dataclasses
from typing import Any, NamedTuple

import parallel
import zoo
from layers._core import Params
from parallel._internal import Channel
from zoo._cli import lean
from zoo._cli.checksum import weights_checksum
from zoo._cli.data import longest_buckets
from zoo._cli.model import OR_A_PRESET, ModelChoice, frozen_dtypes, load_checkpoint
from zoo._cli.settings import Settings
from zoo._errors import InputError, warn
from zoo._models.frozen import Dtypes, narrow_dtypes
from zoo._models.presets import PRESETS
from zoo._training.checkpoint.identity import differences, model_identity
from zoo._training.step.api import Loss
from zoo.lora._layer import is_adapter

_BETA, _TEMPERATURE = 0.1, 1.0
_DPO_LR, _DPO_LORA_LR = 1e-6, 1e-5  # DPO compares sums over whole answers, which small steps already move far


class Frozen(NamedTuple):
    """A reference or a teacher."""

    model: zoo.Model
    params: Params


def load_frozen(settings: Settings, chosen: ModelChoice, channel: Channel, **where: Any) -> Frozen | None:
    """The checkpoint that --reference or --teacher names. `where` is as for `choose_model`."""
    flag, name = _named(settings)
    if name is None:
        return None
    if name.lower() in PRESETS:
        raise InputError(f"{flag} takes a trained checkpoint, but {name} is a preset, whose weights are random.")
    # A reference is the model with other weights, so it gets the same new tokens and longer context.
    own = dataclasses.replace(settings, model=name, revision=None, from_scratch=False)
    own = dataclasses.replace(own, context_length=settings.context_length or (own.rope_scaling and own.max_length))
    if settings.teacher:
        own = dataclasses.replace(own, tokenizer=None, add_tokens=(), rope_scaling=None, context_length=None)
    planning = where.get("device") == "meta"
    if planning:  # only config.json is read
        own = dataclasses.replace(own, tokenizer="bytes", add_tokens=())
    try:
        found = load_checkpoint(own, own.add_tokens, channel, where, lambda model: frozen_model_dtypes(settings, model))
    except InputError as error:
        raise InputError(f"{flag}: {str(error).removesuffix(OR_A_PRESET)}") from None
    if not planning:
        _check_tokenizers(flag, name, found.tokenizer, chosen.tokenizer)
        if settings.reference:
            _check_reference(name, found.model, chosen.model)
    length, context = longest_buckets(settings, settings.accumulate).lengths[-1], found.model.config.max_length
    if settings.teacher and length > context:
        if found.model.config.learned_positions:
            raise InputError(f"--teacher {name} has learned only {context:,} positions. Lower --max-length to that.")
        warn(f"The teacher was made for {context:,} tokens, and will teach on rows of {length:,}. Lower --max-length.")
    return Frozen(found.model, found.params())


def frozen_model_dtypes(settings: Settings, model: zoo.Model) -> Dtypes:
    """The embedding's is that of the residual stream, which a reference must share, or the two would start apart."""
    if (kind := settings.frozen_dtype) is None:
        return {}
    if settings.teacher:
        return narrow_dtypes(model._module, model.shapes, kind)
    dense = narrow_dtypes(model._module, model.shapes, "bfloat16" if kind == "nf4" else kind, embeddings=False)
    return dense | frozen_dtypes(settings, model) if settings.reference else dense


def with_loss(settings: Settings, chosen: ModelChoice, frozen: Frozen | None, channel: Channel) -> ModelChoice:
    """With the loss's default learning rate, and with all that defines it in the run's identity."""
    flags: dict[str, Any] = {}
    if settings.dpo:
        flags = {"--dpo": True, "--beta": settings.beta or _BETA}
        if not settings.has_new_weights:
            chosen = dataclasses.replace(chosen, default_lr=_DPO_LORA_LR if settings.lora_rank else _DPO_LR)
    if settings.teacher and frozen:
        flags = {f"the teacher{key.removeprefix('the model')}": x for key, x in model_identity(frozen.model).items()}
        flags |= {"--temperature": settings.temperature or _TEMPERATURE}
    if frozen:
        flag, name = _named(settings)
        flags = {f"the checksum of {flag}'s weights": weights_checksum(str(name), frozen.params, channel)} | flags
    return dataclasses.replace(chosen, flags=flags | chosen.flags)


def first_weights(settings: Settings, model: zoo.Model, state: zoo.TrainState) -> Frozen | None:
    """DPO's default reference: a copy of those that training will change. No checkpoint may be in `state` yet."""
    if not settings.dpo:
        return None
    dtypes = frozen_model_dtypes(settings, model)
    trained = {name: x for name, x in state.params.items() if name not in state.frozen and not is_adapter(name)}
    return Frozen(model, {name: x.to(dtypes.get(name, x.dtype), copy=True) for name, x in trained.items()})


def make_loss(settings: Settings, model: zoo.Model, frozen: Frozen | None, mesh: parallel.Mesh) -> Loss | None:
    """None stands for the next-token loss."""
    if frozen is None:
        return None
    if settings.dpo:
        return zoo.dpo_loss(frozen.params, beta=settings.beta or _BETA)
    # With one tokenizer, any further rows of a head are padding.
    shared = min(frozen.model.config.vocab_size, model.config.vocab_size)
    # Left alone, a teacher would follow its narrow weights into bfloat16 products.
    is_wide = lean.precision(settings, mesh) == "float32"
    teacher = frozen.model.with_options(precision="float32") if is_wide else frozen.model
    temperature = settings.temperature or _TEMPERATURE
    return zoo.distillation_loss(teacher, frozen.params, temperature=temperature, vocab_size=shared)


def description(settings: Settings, frozen: Frozen | None) -> str | None:
    """For the start of a run."""
    if settings.teacher and frozen:
        size = sum(shape.numel() for shape in frozen.model.shapes.values())
        return (
            f"teacher: {settings.teacher}, {size:,} parameters, at temperature {settings.temperature or _TEMPERATURE}"
        )
    if not settings.dpo:
        return None
    start = "the model without its adapters" if settings.lora_rank else "a copy of the model"
    return f"DPO with beta {settings.beta or _BETA}; reference: {settings.reference or f'{start}, as it begins'}"


def _named(settings: Settings) -> tuple[str, str | None]:
    return ("--teacher", settings.teacher) if settings.teacher else ("--reference", settings.reference)


def _check_tokenizers(flag: str, name: str, theirs: zoo.Tokenizer, ours: zoo.Tokenizer) -> None:
    """Chat templates may differ, as both models read the same ids."""
    other, own = ({n: token for token, n in each._backend.get_vocab().items()} for each in (theirs, ours))
    if (n := min((n for n in own | other if own.get(n) != other.get(n)), default=None)) is not None:
        here, there = (f"{each[n]!r:.40}" if n in each else "no token" for each in (own, other))
        raise InputError(
            f"{flag} {name} has another tokenizer: id {n} is {there} for it, and {here} for the model. Both must read "
            f"the same ids, so choose one with the model's tokenizer or, for new weights, add --tokenizer {name}."
        )


def _check_reference(name: str, reference: zoo.Model, model: zoo.Model) -> None:
    ignored = "max_length", "balancing", "bias_rate"  # which do not change what a model computes
    ours, theirs = ({k: x for k, x in model_identity(m).items() if not k.endswith(ignored)} for m in (model, reference))
    if found := differences(ours, theirs):
        raise InputError(f"--reference must be the same model with other weights. In {name}, {found}.")
