"""The flags that choose the model, and the model that they give."""

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

import zoo
from layers._core import Params
from parallel._internal import Channel
from zoo._cli.flags import flag
from zoo._cli.trained import Trained
from zoo._errors import InputError
from zoo._models.frozen import Dtypes, FrozenDtype, narrow_dtypes
from zoo._models.presets import PRESETS
from zoo._patterns import matching
from zoo._pretrained.config_file import CONFIG, find_config, read_config
from zoo._pretrained.copies import agreed_revision
from zoo._pretrained.extend import extended
from zoo._pretrained.load import load_as
from zoo._pretrained.mistaken import base_name
from zoo._pretrained.vocabulary import TABLES, rebuilt, with_rows, with_tokens
from zoo._training.checkpoint.identity import as_json
from zoo._training.step.balance import biases_in
from zoo.lora._adapt import ALL_BUT_ADAPTERS, with_adapters, with_first_values
from zoo.lora._theirs import adapted_peft_layers
from zoo.lora._whole import plan_whole

OR_A_PRESET = f" The presets are {', '.join(PRESETS)}."
_NAMED_TOKENS = {"bos_token", "eos_token", "pad_token"}


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model: str = "tiny"
    """A preset (tiny, hybrid, small, 135m, 1b), a checkpoint's folder, or its name on the Hugging Face Hub."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub."""
    rope_scaling: Literal["linear", "dynamic", "yarn", "llama3", "longrope"] | None = None
    """Extend the model's context to --context-length, by scaling its RoPE."""
    context_length: int | None = None
    """The context that the model is for, in tokens. With --rope-scaling, by default --max-length."""
    tokenizer: str | None = None
    """A checkpoint whose tokenizer to use, or bytes. By default the model's own, or bytes for a preset."""
    chat_template: str | None = None
    """In place of the tokenizer's own: chatml, which has tools and reasoning, or a Jinja file. It is saved too."""

    @property
    def has_new_weights(self) -> bool:
        return self.model.lower() in PRESETS or getattr(self, "from_scratch", False)


@dataclass(frozen=True, kw_only=True)
class TrainingModelSettings(ModelSettings):
    from_scratch: bool = False
    """Start from random weights, with only the config of --model, which may then be a config.json."""
    add_tokens: tuple[str, ...] = ()
    """New special tokens. The embedding and the head get rows for them, and are trained even with --lora-rank."""
    freeze: tuple[str, ...] = ()
    """Parameters that stay as they are, by patterns such as 'embed.*'. One that starts with ! takes names out again."""
    balancing: float | None = None
    """The weight of the experts' balancing loss. By default the model's own."""
    bias_rate: float | None = None
    """How far a step moves the experts' balancing bias; 0 keeps it fixed. By default the model's own."""
    lora_rank: int | None = None
    """Train only low-rank adapters of this rank. They are saved in adapter/, and merged into final/."""
    lora_alpha: float | None = None
    """An adapter counts alpha / rank times. By default twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """The linear layers to adapt, by patterns such as '*.attention.[qv]'. By default all those in the blocks;
    experts need a pattern with that word, such as '*.experts.*'."""
    unfreeze: tuple[str, ...] = ()
    """Parameters to train in full beside the adapters, by patterns such as '*norm.*': peft's modules_to_save."""
    frozen_dtype: FrozenDtype | None = None
    """Of the matrices that --lora-rank or --freeze leaves alone, and of a reference's or teacher's. By default
    bfloat16 on a GPU; nf4 has 4 bits."""

    @property
    def has_frozen_weights(self) -> bool:
        """Of a checkpoint."""
        return not self.has_new_weights and bool(self.lora_rank or self.freeze)

    def _narrow_dtypes(self, model: zoo.Model, frozen: Collection[str]) -> Dtypes:
        kind = None if self.has_new_weights else self.frozen_dtype
        return narrow_dtypes(model._module, frozen, kind, embeddings=self.lora_rank is not None) if kind else {}


@dataclass(frozen=True)
class ModelChoice:
    model: zoo.Model
    tokenizer: zoo.Tokenizer
    params: Callable[[], Params]  # the first weights, made when they are needed
    default_lr: float
    flags: dict[str, Any] = field(default_factory=dict)  # those that must not change on a resume, as JSON values
    freeze: tuple[str, ...] = ()  # for `TrainState.create`
    unfrozen: tuple[str, ...] = ()  # the parameters that are trained beside adapters
    base: str | None = None  # as in `Trained`
    alpha: float | None = None
    revision: str | None = None

    @property
    def identity(self) -> dict[str, Any]:
        return {"the model": repr(self.model.config)} | self.flags

    @property
    def trained(self) -> Trained:
        return Trained(self.model.config, self.tokenizer, self.base, self.alpha, self.revision)


def choose_model(settings: ModelSettings, seed: int, channel: Channel | None = None, **where: Any) -> ModelChoice:
    """`where` is `mesh=` or `device=`. For the device "meta", no weights are read. All of `channel` make the call."""
    channel = channel or Channel(None)
    if isinstance(settings, TrainingModelSettings):
        _check_adapter_flags(settings)
        _check_frozen_flags(settings)
    if settings.rope_scaling and settings.context_length is None:
        settings = dataclasses.replace(settings, context_length=getattr(settings, "max_length", None))
        if settings.context_length is None:
            raise InputError("--rope-scaling needs the length to extend to: --max-length, or --context-length.")
    tokens = settings.add_tokens if isinstance(settings, TrainingModelSettings) else ()
    if settings.has_new_weights:
        chosen = _new(settings, tokens, seed, channel, where)
    else:
        chosen = load_checkpoint(settings, tokens, channel, where, lambda model: frozen_dtypes(settings, model))
    if settings.chat_template is not None:
        chosen = dataclasses.replace(chosen, tokenizer=chosen.tokenizer._with_template(settings.chat_template))
    if not isinstance(settings, TrainingModelSettings):
        return chosen
    chosen = dataclasses.replace(chosen, freeze=settings.freeze)
    is_own = settings.frozen_dtype == "nf4" and not getattr(settings, "teacher", None)
    if is_own and torch.uint8 not in frozen_dtypes(settings, chosen.model).values():
        raise InputError("--frozen-dtype nf4 is for the blocks' matrices, and none of those is frozen. Leave it out.")
    if settings.balancing is not None:
        if not chosen.model.config.experts:
            raise InputError(f"{settings.model} has no experts to balance. Leave out --balancing.")
        chosen = dataclasses.replace(chosen, model=rebuilt(chosen.model, balancing=settings.balancing))
    if settings.bias_rate is not None:
        chosen = dataclasses.replace(chosen, model=_with_bias_rate(chosen.model, settings))
    if settings.lora_rank is not None:
        chosen = _with_adapters(chosen, settings, seed)
    frozen = matching(chosen.freeze, chosen.model.shapes, "parameter")
    if settings.bias_rate and set(biases_in(chosen.model.shapes)) <= set(frozen):
        raise InputError("--bias-rate cannot move a bias that --freeze or --lora-rank has frozen. Leave it out.")
    if tokens and (fixed := [name for name in TABLES if name in frozen]):
        raise InputError(f"--add-tokens needs {fixed[0]} to be trained, or they mean nothing. Take it out of --freeze.")
    flags = {name: getattr(settings, name) for name in ("freeze", "lora_rank", "lora_alpha", "lora_targets")}
    # Earlier runs did not record these, so they count only where they are given.
    flags |= {name: x for name in ("from_scratch", "add_tokens", "unfreeze") if (x := getattr(settings, name))}
    flags |= {"frozen_dtype": settings.frozen_dtype} if settings.frozen_dtype not in (None, "float32") else {}
    return dataclasses.replace(chosen, flags=as_json({flag(name): x for name, x in flags.items()}))


def _new(
    settings: ModelSettings, tokens: tuple[str, ...], seed: int, channel: Channel, where: dict[str, Any]
) -> ModelChoice:
    if settings.model.lower() not in PRESETS:
        config, tokenizer = _shape_of(settings, channel)
    elif settings.revision is not None:
        raise InputError(f"{settings.model} is a preset, which has no revisions. Leave out --revision.")
    else:
        config, tokenizer = zoo.preset(settings.model), _named_tokenizer(settings, channel) or zoo.Tokenizer.bytes()
    tokenizer = with_tokens(tokenizer, tokens) if tokens else tokenizer
    config = extended(config, settings.context_length, settings.rope_scaling)
    model = zoo.Model(dataclasses.replace(config, vocab_size=max(config.vocab_size, tokenizer.vocab_size)))
    return ModelChoice(model, tokenizer, lambda: model.init(seed, **where), 0.4 / config.dim)


def _shape_of(settings: ModelSettings, channel: Channel) -> tuple[zoo.Config, zoo.Tokenizer]:
    """For --from-scratch. --model may be the JSON file itself."""
    revision = settings.revision
    if not Path(settings.model).expanduser().is_file():
        revision = agreed_revision(settings.model, revision, CONFIG, channel)
    with channel.patiently():
        source, file = find_config(settings.model, revision)
        name, config = source.name, read_config(source, file, for_new_weights=True)
    if tokenizer := _named_tokenizer(settings, channel):  # the config's ids are those of another vocabulary
        named = tokenizer._named_tokens()
        ids = {f"{key}_id": tokenizer._backend.token_to_id(named[key]) for key in named.keys() & _NAMED_TOKENS}
        kept = {key: x for key, x in config.extras.items() if not key.endswith(("_token_id", "generation_config"))}
        return dataclasses.replace(config, extras=kept | ids), tokenizer
    if "tokenizer.json" not in source.files:
        raise InputError(f"There is no tokenizer.json in {name}. Give --tokenizer a checkpoint that has one, or bytes.")
    return config, _load_tokenizer(name, revision, channel)


def _named_tokenizer(settings: ModelSettings, channel: Channel) -> zoo.Tokenizer | None:
    if settings.tokenizer == "bytes" and not Path("bytes").is_dir():
        return zoo.Tokenizer.bytes()
    return _load_tokenizer(settings.tokenizer, None, channel) if settings.tokenizer else None


def _load_tokenizer(name: str, revision: str | None, channel: Channel) -> zoo.Tokenizer:
    revision = agreed_revision(name, revision, "tokenizer.json", channel)
    with channel.patiently():
        return zoo.load_tokenizer(name, revision=revision)


def load_checkpoint(
    settings: ModelSettings,
    tokens: tuple[str, ...],
    channel: Channel,
    where: dict[str, Any],
    dtypes: Callable[[zoo.Model], Dtypes],
) -> ModelChoice:
    name, longer = settings.model, (settings.context_length, settings.rope_scaling)
    try:
        revision = agreed_revision(name, settings.revision, CONFIG, channel)
        if where.get("device") == "meta":  # to plan, the config is enough
            source, file = find_config(name, revision)
            name, model = source.name, zoo.Model(extended(read_config(source, file), *longer))
            params: Params = {}
        else:
            how: dict[str, Any] = {"revision": revision, "max_length": longer[0], "rope_scaling": longer[1]}
            model, params = load_as(dtypes, name, channel=channel, **how | where)
    except InputError as error:
        hint = "" if "/" in name or Path(name).exists() else OR_A_PRESET
        raise InputError(f"{error}{hint}") from None
    tokenizer = _named_tokenizer(settings, channel) or _load_tokenizer(name, revision, channel)
    if tokens:
        old, tokenizer = tokenizer, with_tokens(tokenizer, tokens)
        model = rebuilt(model, vocab_size=max(model.config.vocab_size, tokenizer.vocab_size))
        params = with_rows(params, old, tokens)
    return ModelChoice(model, tokenizer, lambda: params, 5e-5)


def frozen_dtypes(settings: ModelSettings, model: zoo.Model) -> Dtypes:
    """For the checkpoint's model, without adapters."""
    if not isinstance(settings, TrainingModelSettings):
        return {}
    if settings.lora_rank is None:
        return settings._narrow_dtypes(model, set(matching(settings.freeze, model.shapes, "parameter")))
    return settings._narrow_dtypes(model, model.shapes.keys() - _unfrozen(settings, model))


def _check_frozen_flags(settings: TrainingModelSettings) -> None:
    if settings.frozen_dtype and not settings.has_frozen_weights:
        raise InputError(
            "--frozen-dtype is for a checkpoint's weights under --lora-rank or --freeze, or for those of --dpo's "
            "reference or a --teacher. Leave it out."
        )


def _unfrozen(settings: TrainingModelSettings, model: zoo.Model) -> list[str]:
    names = matching(settings.unfreeze, model.shapes, "parameter")
    return names + [name for name in TABLES if settings.add_tokens and name in model.shapes and name not in names]


def _with_bias_rate(model: zoo.Model, settings: TrainingModelSettings) -> zoo.Model:
    if (routing := model.config.routing) is None or not biases_in(model.shapes):
        raise InputError(f"{settings.model} has no experts with a balancing bias. Leave out --bias-rate.")
    return rebuilt(model, routing=dataclasses.replace(routing, bias_rate=settings.bias_rate))


def _check_adapter_flags(settings: TrainingModelSettings) -> None:
    if settings.lora_rank is None:
        if settings.lora_alpha is not None or settings.lora_targets:
            raise InputError("--lora-alpha and --lora-targets need --lora-rank, such as 8.")
        if settings.unfreeze:
            raise InputError("--unfreeze trains weights beside adapters. Add --lora-rank, or choose with --freeze.")
    elif settings.model.lower() in PRESETS:
        raise InputError("--lora-rank adapts a trained checkpoint, but a preset's weights are random. Name a --model.")
    elif settings.from_scratch:
        raise InputError("--lora-rank adapts trained weights, and --from-scratch has none. Leave one of them out.")
    elif settings.freeze:
        raise InputError(
            "--lora-rank freezes all but the adapters. Leave out --freeze; --lora-targets chooses layers, and "
            "--unfreeze further weights."
        )


def _with_adapters(chosen: ModelChoice, settings: TrainingModelSettings, seed: int) -> ModelChoice:
    assert settings.lora_rank is not None
    model = with_adapters(chosen.model, settings.lora_rank, settings.lora_alpha, settings.lora_targets or None)
    unfrozen = _unfrozen(settings, chosen.model)
    plan_whole(model, unfrozen, adapted_peft_layers(model))  # both refuse what peft cannot store, before the training
    # Given its name, peft would silently load the unscaled RoPE.
    base = None if settings.rope_scaling else base_name(settings.model)
    return dataclasses.replace(
        chosen,
        model=model,
        params=lambda: with_first_values(model, chosen.params(), seed),
        default_lr=2e-4,
        freeze=(*ALL_BUT_ADAPTERS, *(f"!{name}" for name in unfrozen)),
        unfrozen=tuple(unfrozen),
        base=base,
        revision=base and settings.revision,
        alpha=settings.lora_alpha,
    )
