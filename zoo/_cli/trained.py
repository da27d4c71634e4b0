"""A run's model without its weights: all that is needed to write a checkpoint's weights for transformers or peft."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import zoo
from layers._core import Params, at_least_float32, dtype_for, nf4, some
from zoo._atomic import staged
from zoo._cli.carrying import keep_copy
from zoo._data.tokenize.tokenizer import tokenizer_files
from zoo._errors import InputError
from zoo._models.frozen import check_nf4
from zoo._pretrained.config_file import CONFIG, GENERATION, write_config
from zoo._pretrained.save import save_lazily, widest_dtype
from zoo._pretrained.stops import with_stops
from zoo._training.run.folder import MODEL_FILES
from zoo.lora._adapt import adapted
from zoo.lora._layer import adapters, is_adapter, merged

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
        keep_copy(self.config, run)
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
        """By default in the widest dtype of `params`. Adapters are merged before a weight is rounded to it."""
        layers, model = adapters(self._model(params)._module), zoo.Model(self.config)
        shapes, dtype = model.shapes, dtype or widest_dtype({name: x.dtype for name, x in params.items()})
        dtypes = {name: dtype_for(name, shapes, dtype) for name in shapes}
        if any(map(nf4.is_packed, params.values())):
            check_nf4()

        def make(name: str) -> Tensor:
            x, (owner, _, leaf) = params[name], name.rpartition(".")
            if nf4.is_packed(x):
                x = nf4.as_dense(x, shapes[name][-1], torch.float32)
            if leaf == "weight" and owner in layers:
                a, b = params[f"{owner}.lora_a"], params[f"{owner}.lora_b"]
                x = merged(x.to(at_least_float32(x.dtype)), a, b, layers[owner].alpha)
            return _cast({name: x}, dtypes[name])[name]

        save_lazily(model, dtypes, make, folder, self.tokenizer)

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
        packed = {name for name in own if nf4.is_packed(params[name])}
        shapes = {name: nf4.packed_shape(x) if name in packed else x for name, x in model.shapes.items()}
        if odd := sorted(name for name in own | shapes if own.get(name) != shapes.get(name)):
            raise InputError(f"The weights do not fit the model's config: {some(odd)}. Name the run's own --model.")
        ranks = {name.removesuffix(".lora_a"): x.shape[-2] for name, x in params.items() if name.endswith(".lora_a")}
        return adapted(model, {name: (r, self.alpha or 2 * r) for name, r in ranks.items()}) if ranks else model


def _cast(params: Params, dtype: torch.dtype | None) -> Params:
    cast = params if dtype is None else {name: x.to(dtype_for(name, params, dtype)) for name, x in params.items()}
    if dtype == torch.float16 and (large := [name for name, x in cast.items() if x.isinf().any()]):
        raise InputError(f"There are values too large for float16 in {some(large)}. Use --dtype bfloat16.")
    return cast
