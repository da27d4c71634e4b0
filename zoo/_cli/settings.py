"""The flags of `zoo train`."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from layers._transforms.regions import Remat
from parallel._sharding.layouts import LayoutName
from parallel._sharding.placement import Strategy
from parallel._sharding.tokens import AXES
from zoo._errors import InputError
from zoo._models.model import Precision


@dataclass(frozen=True)
class Settings:
    """Train a language model. With no flags: the tiny preset, on the source of Python's standard library."""

    model: str = "tiny"
    """A preset (tiny, small, 135m, 1b), a checkpoint's folder, or its name on the Hugging Face Hub."""
    data: tuple[Path, ...] = ()
    """Text or JSON Lines files, folders of them, or globs."""
    out: Path | None = None
    """The folder for metrics.jsonl and final/. By default a new one under runs/."""
    steps: int = 300
    """How many steps to take. The data repeats if it runs out."""
    max_length: int | None = None
    """The longest row, in tokens. By default 1024."""
    tokens_per_step: int | None = None
    """A multiple of --max-length. By default the first from 4096 on."""
    buckets: int = 3
    """How many row lengths there may be: --max-length and its halves."""
    lr: float | None = None
    """The peak learning rate. By default 5e-5 for a checkpoint, and 0.4 / width for a preset."""
    warmup_steps: int | None = None
    """Steps until the peak, after which the rate falls along a cosine to a tenth. By default a tenth of the steps."""
    weight_decay: float = 0.1
    """AdamW's, for matrices only."""
    clip: float = 1.0
    """The largest norm of the gradient."""
    seed: int = 0
    """For a preset's weights and the order of the data."""
    text_column: str | None = None
    """The field that holds the text, where records have several candidates."""
    tokenizer: str | None = None
    """A checkpoint whose tokenizer to use. By default the model's own, or bytes for a preset."""
    held_out_tokens: int = 32768
    """How much data is set aside to measure the loss on; at most 5% of it. 0 for none."""
    eval_every: int = 100
    """Steps between measurements of the held-out loss."""
    mesh: str | None = None
    """How to split the work among torchrun's processes, such as data=2,seq=2. By default all are "data"."""
    layout: LayoutName | None = None
    """Which tokens each rank holds. By default balanced."""
    strategy: Strategy = "ring"
    """How ranks reach each other's keys."""
    shard_params: bool = True
    """Split parameters, gradients and optimizer state over the mesh."""
    accumulate: int = 1
    """Run each step's rows in this many parts, to save memory."""
    remat: Remat = "none"
    """What the backward pass recomputes, to save memory."""
    precision: Precision | None = None
    """Of matrix products. By default bfloat16 on a GPU and float32 on a CPU."""
    device: Literal["cpu", "cuda"] | None = None
    """By default the GPU where there is one."""
    compile: bool = True
    """Compile the step, once for each row length."""

    def check(self) -> None:
        positive = "steps", "max_length", "tokens_per_step", "buckets", "clip", "eval_every", "accumulate"
        for name in (*positive, "lr", "warmup_steps", "weight_decay", "seed", "held_out_tokens"):
            value = getattr(self, name)
            if value is not None and not (0 <= value < math.inf and (value or name not in positive)):
                rule = "positive" if name in positive else "0 or more"
                raise InputError(f"--{name.replace('_', '-')} must be {rule}, got {value}.")

    def axes(self) -> dict[str, int] | None:
        if self.mesh is None:
            return None
        pairs = [re.fullmatch(rf"\s*({'|'.join(AXES)})\s*=\s*([1-9]\d*)\s*", part) for part in self.mesh.split(",")]
        axes = {pair[1]: int(pair[2]) for pair in pairs if pair}
        if len(axes) != len(pairs):
            raise InputError(
                f"--mesh takes sizes for {', '.join(AXES)}, each once, as in data=2,seq=2; got {self.mesh!r}."
            )
        return axes
