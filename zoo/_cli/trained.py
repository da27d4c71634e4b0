"""A run's model without its weights: all that is needed to write a checkpoint's weights for transformers or peft."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch

import zoo
from layers._core import Params, some
from zoo._atomic import staged
from zoo._data.tokenize.tokenizer import tokenizer_files
from zoo._errors import InputError
from zoo._pretrained.config_file import CONFIG, GENERATION, write_config
from zoo._pretrained.stops import with_stops
from zoo._training.run.folder import MODEL_FILES
from zoo.lora._adapt import adapted
from zoo.lora._layer import is_adapter

BASE, REVISION = "_name_or_path", "_commit_hash"  # transformers' keys for where a config came from


@dataclass(frozen=True)
class Trained:
    config: zoo.Config
    tokenizer: zoo.Tokenizer
    base: str | None = None  # the checkpoint that peft may load under the adapters
    alpha: float | None = None  # of the adapters; by default twice their rank
    revision: str | None = None  # of `base`

    def stopping(self, after_turns: bool) -> "Trained":
        """It stops where it was trained to: at the end of a document, and perhaps at the end of an answer."""
        ids = [self.tokenizer.eos_id, *(self.tokenizer._turn_end_ids() if after_turns else ())]
        return dataclasses.replace(self, config=with_stops(self.config, ids))

    def save_files(self, run: Path) -> None:
        """So that a checkpoint can be exported wherever the run is taken, and whatever becomes of its --model."""
        origin = {BASE: self.base, REVISION: self.revision}
        config, folder = dataclasses.replace(self.config, extras=self.config.extras | origin), run / MODEL_FILES
        texts = {name: text.encode() for name, text in write_config(config, torch.float32, None).items()}
        paths = [path for path in (folder / CONFIG, folder / GENERATION, *tokenizer_files(folder)) if path.is_file()]
        old = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        if old == texts | self.tokenizer._files:  # as on most resumes, when an export may be reading them
            return
        with staged(folder, CONFIG, list(old)) as new:
            for name, text in texts.items():
                (new / name).write_bytes(text)
            self.tokenizer.save(new)

    def save_model(self, params: Params, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Any adapters are merged first, so the sum is rounded once."""
        model = self._model(params)
        model, params = zoo.lora.merge(model, params) if any(map(is_adapter, params)) else (model, params)
        zoo.save(model, _cast(params, dtype), folder, tokenizer=self.tokenizer)

    def save_adapter(
        self, params: Params, frozen: tuple[str, ...], folder: Path, dtype: torch.dtype | None = None
    ) -> None:
        trained = {name: x for name, x in params.items() if name not in frozen}
        also = [name for name in trained if not is_adapter(name)]
        model, cast = self._model(params), params | _cast(trained, dtype)
        zoo.lora.save(model, cast, folder, base=self.base, revision=self.revision, also=also, tokenizer=self.tokenizer)

    def _model(self, params: Params) -> zoo.Model:
        model = zoo.Model(self.config)
        own = {name: x.shape for name, x in params.items() if not is_adapter(name)}
        if odd := sorted(name for name in own | model.shapes if own.get(name) != model.shapes.get(name)):
            raise InputError(f"The weights do not fit the model's config: {some(odd)}. Name the run's own --model.")
        ranks = {name.removesuffix(".lora_a"): len(x) for name, x in params.items() if name.endswith(".lora_a")}
        return adapted(model, {name: (r, self.alpha or 2 * r) for name, r in ranks.items()}) if ranks else model


def _cast(params: Params, dtype: torch.dtype | None) -> Params:
    cast = params if dtype is None else {name: x.to(dtype) for name, x in params.items()}
    if dtype == torch.float16 and (large := [name for name, x in cast.items() if x.isinf().any()]):
        raise InputError(f"There are values too large for float16 in {some(large)}. Use --dtype bfloat16.")
    return cast
