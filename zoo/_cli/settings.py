"""The flags of `zoo train`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from layers._transforms.regions import Remat
from parallel._sharding.layouts import LayoutName
from parallel._sharding.placement import Strategy
from parallel._sharding.tokens import AXES
from zoo._cli.data import TrainingDataSettings
from zoo._cli.flags import check_numbers
from zoo._cli.model import TrainingModelSettings
from zoo._errors import InputError
from zoo._models.model import Precision


@dataclass(frozen=True, kw_only=True)
class Settings(TrainingDataSettings, TrainingModelSettings):
    """Train a language model. With no flags: the tiny preset, on the source of Python's standard library."""

    out: Path | None = None
    """The folder for metrics.jsonl and final/. By default a new one under runs/."""
    steps: int = 300
    """How many steps to take. The data repeats if it runs out."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """With muon, the matrices of the blocks get Muon, at AdamW's scale, and all else gets AdamW."""
    lr: float | None = None
    """The peak learning rate. By default 5e-5 for a checkpoint, and 0.4 / width for a preset."""
    warmup_steps: int | None = None
    """Steps until the peak, after which the rate falls along a cosine to a tenth. By default a tenth of the steps."""
    weight_decay: float = 0.1
    """For matrices only."""
    clip: float = 1.0
    """The largest norm of the gradient."""
    seed: int = 0
    """For a preset's weights and the order of the data."""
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
        positive = "steps", "clip", "eval_every", "accumulate"
        check_numbers(self, positive, not_negative=("lr", "warmup_steps", "weight_decay", "seed"))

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
