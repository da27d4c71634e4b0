"""The flags that choose the model, and the model that they give."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import zoo
from layers._nn.weights import Params
from zoo._errors import InputError
from zoo._models.presets import PRESETS
from zoo._pretrained.save import check_savable


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    model: str = "tiny"
    """A preset (tiny, small, 135m, 1b), a checkpoint's folder, or its name on the Hugging Face Hub."""
    tokenizer: str | None = None
    """A checkpoint whose tokenizer to use. By default the model's own, or bytes for a preset."""


@dataclass(frozen=True, kw_only=True)
class TrainingModelSettings(ModelSettings):
    freeze: tuple[str, ...] = ()
    """Parameters that stay as they are, by patterns such as 'embed.*'."""


@dataclass(frozen=True)
class Chosen:
    model: zoo.Model
    tokenizer: zoo.Tokenizer
    params: Callable[[], Params]  # the first weights, made when they are needed
    freeze: tuple[str, ...]  # for `TrainState.create`
    default_lr: float
    identity: dict[str, Any]  # JSON values, by a name fit for a message, that settle what is trained

    def check_export(self, out: Path) -> None:
        check_savable(self.model, out / "final", self.tokenizer)

    def export(self, params: Params, out: Path) -> str:
        """Write the trained model, from whole tensors, and say where."""
        zoo.save(self.model, params, out / "final", tokenizer=self.tokenizer)
        return f"the model in {out / 'final'}"


def choose_model(settings: ModelSettings, seed: int, **where: Any) -> Chosen:
    """`where` is `mesh=` or `device=`."""
    name = settings.model
    freeze = settings.freeze if isinstance(settings, TrainingModelSettings) else ()
    if name.lower() in PRESETS:
        tokenizer = zoo.load_tokenizer(settings.tokenizer) if settings.tokenizer else zoo.Tokenizer.bytes()
        config = zoo.preset(name)
        model = zoo.Model(dataclasses.replace(config, vocab_size=max(config.vocab_size, tokenizer.vocab_size)))
        make, lr = lambda: model.init(seed, **where), 0.4 / config.dim
    else:
        try:
            model, params = zoo.load(name, **where)
        except InputError as error:
            hint = "" if "/" in name or Path(name).exists() else f" The presets are {', '.join(PRESETS)}."
            raise InputError(f"{error}{hint}") from None
        tokenizer, make, lr = zoo.load_tokenizer(settings.tokenizer or name), lambda: params, 5e-5
    return Chosen(model, tokenizer, make, freeze, lr, {"the model": repr(model.config), "--freeze": list(freeze)})
