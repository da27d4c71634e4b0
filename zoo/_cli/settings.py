"""The flags of `zoo train`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from layers._core import OFFLOADING, Remat
from zoo._cli.data import TrainingDataSettings
from zoo._cli.flags import check_numbers, flag
from zoo._cli.machine import MachineSettings
from zoo._cli.model import TrainingModelSettings
from zoo._data.pack.batches import refuse_for_preferences
from zoo._errors import InputError
from zoo._training.run.loop import KEEP, MAX_SKIPS
from zoo._training.run.trackers import chosen_trackers

_WITHOUT_EPOCHS = {
    "streaming": "the length of a stream is not known before its end",
    "data_weights": "each source of a mixture repeats at its own pace",
    "context_schedule": "its rows are packed across the ends of epochs, so no step ends one",
}


@dataclass(frozen=True, kw_only=True)
class Settings(MachineSettings, TrainingDataSettings, TrainingModelSettings):
    """Train a language model. With no flags: the tiny preset, on the source of Python's standard library."""

    config: Path | None = None
    """A TOML file of settings, such as a run's settings.toml. Flags override it."""
    out: Path | None = None
    """The run's folder; a run in it is resumed. By default under runs/: this command's unfinished run, or a new one."""
    beta: float | None = None
    """For --dpo: a larger one keeps the model nearer to its reference. By default 0.1."""
    reference: str | None = None
    """For --dpo: a checkpoint of the same model to compare with. By default --model, as it is before the run."""
    teacher: str | None = None
    """Distil this checkpoint, which has the same tokenizer: the loss is the KL divergence from its predictions."""
    temperature: float | None = None
    """For --teacher: both models' logits are divided by it. By default 1."""
    steps: int = 300
    """The step to end at. The data repeats if it runs out. A larger number extends a finished run."""
    epochs: float | None = None
    """In place of --steps: how often to go through the data, such as 3 or 0.5. A larger number extends a run."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """With muon, the matrices of the blocks get Muon, at AdamW's scale, and all else gets AdamW."""
    lr: float | None = None
    """The peak learning rate. By default 5e-5 for a checkpoint, 2e-4 with LoRA, and 0.4 / width for new weights.
    With --dpo the first two are 1e-6 and 1e-5."""
    lr_schedule: Literal["cosine", "wsd"] = "cosine"
    """After the warm-up: a cosine to a tenth; or wsd, which stays at the peak and then falls in a line to 0."""
    warmup_steps: int | None = None
    """Steps until the peak. By default a tenth of the schedule, as it was at the run's first start."""
    decay_steps: int | None = None
    """The step at which the schedule ends. A cosine stays at its tenth after that. By default --steps."""
    cooldown_steps: int | None = None
    """For wsd: the last steps of the schedule, in which the rate falls. By default a fifth of it."""
    weight_decay: float = 0.1
    """For matrices only."""
    clip: float = 1.0
    """The largest norm of the gradient."""
    dropout: float | None = None
    """The share of what each mixer and MLP adds to the residual stream that training drops, such as 0.1."""
    lora_dropout: float | None = None
    """The share of each adapter's input that training drops, such as 0.05."""
    seed: int = 0
    """For new weights, the order of the data and dropout."""
    accumulate: int = 1
    """Run each step's rows in this many parts, to save memory."""
    remat: Literal["auto", Remat] = "auto"
    """What the backward pass recomputes, to save memory. auto does so in as few blocks as it must."""
    host_memory_limit: float | None = None
    """GiB of the host's memory that each rank may offload to from its GPU. By default most of that memory."""
    memory_limit: float | None = None
    """For --remat auto, in GiB on each rank. By default most of the device's memory."""
    weight_dtype: Literal["float32", "bfloat16"] | None = None
    """Of the weights, by default float32. In bfloat16 their updates are rounded stochastically."""
    compensate: bool = False
    """Keep a further byte of each bfloat16 weight in the optimizer's state, against the noise of rounding."""
    moment_dtype: Literal["float32", "bfloat16", "int8"] | None = None
    """The dtype of the optimizer's moments, by default float32. Its arithmetic stays in float32."""
    grad_dtype: Literal["float32", "bfloat16"] | None = None
    """The dtype in which gradients wait for the optimizer, and --accumulate adds them up. By default the weights'."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in the host's memory. Each step then takes it to the GPU and back."""
    eval_every: int = 100
    """Steps between measurements of the held-out loss."""
    save_every: int | None = None
    """Steps between checkpoints. By default, ten minutes. The last step is saved too."""
    keep: int = KEEP
    """How many checkpoints stay. With 0 none is written, and the run cannot be resumed."""
    keep_best: bool = False
    """Also keep the checkpoint with the lowest held-out loss, for zoo export --step best."""
    max_skips: int = MAX_SKIPS
    """Stop at this many steps in a row whose loss or gradient is not finite."""
    tensorboard: bool = False
    """Also write the metrics to tensorboard/ in the run's folder."""
    wandb: bool = False
    """Also send the metrics to Weights & Biases. Its own variables apply, such as WANDB_PROJECT and WANDB_MODE."""
    mlflow: bool = False
    """Also send the metrics to MLflow. MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME say where."""
    profile: bool = False
    """Write a torch profiler trace of three steps to profile/ in the run's folder."""
    check: bool = False
    """Compare each newly compiled step with torch's own kernels, and stop if they differ. It is not saved."""

    @property
    def has_frozen_weights(self) -> bool:
        return super().has_frozen_weights or self.dpo or self.teacher is not None

    def validate(self) -> None:
        check_numbers(self)
        self._check_loss()
        for name in "dropout", "lora_dropout":
            if (getattr(self, name) or 0) >= 1:
                raise InputError(f"{flag(name)} is a share, so it must be less than 1, got {getattr(self, name)}.")
        if self.lora_dropout and self.lora_rank is None:
            raise InputError("--lora-dropout needs --lora-rank, such as 8.")
        if self.check and not self.compile:
            raise InputError("--check compares compiled code with torch's own kernels. Leave out it or --no-compile.")
        self.check_host_memory_limit(self.device)
        if self.memory_limit is not None and self.remat != "auto":
            raise InputError("--memory-limit guides --remat auto. Leave out one of the two flags.")
        if self.frozen_dtype == "nf4" and self.precision == "float8":
            raise InputError("--frozen-dtype nf4 has no float8 products. Leave out one of the two flags.")
        if self.frozen_dtype == "float32" and self.weight_dtype == "bfloat16":
            raise InputError(
                "--weight-dtype bfloat16 narrows the frozen weights too. Leave out --frozen-dtype float32."
            )
        if self.compensate and self.weight_dtype != "bfloat16":
            raise InputError("--compensate is for --weight-dtype bfloat16. Add that, or leave it out.")
        if self.save_every and not self.keep:
            raise InputError("--save-every asks for checkpoints, and --keep 0 for none. Leave one of them out.")
        if self.keep_best and self.held_out_tokens == 0 and not self.eval_data:
            raise InputError(
                "--keep-best goes by the held-out loss. Leave out --held-out-tokens 0, or add --eval-data."
            )
        if self.cooldown_steps is not None and self.lr_schedule != "wsd":
            raise InputError("--cooldown-steps is for --lr-schedule wsd. Add that, or leave it out.")
        if self.epochs is None:
            self._check_schedule()
        elif unknown := [name for name in _WITHOUT_EPOCHS if getattr(self, name)]:
            raise InputError(
                f"--epochs does not go with {flag(unknown[0])}: {_WITHOUT_EPOCHS[unknown[0]]}. Use --steps."
            )
        chosen_trackers(tensorboard=self.tensorboard, wandb=self.wandb, mlflow=self.mlflow)

    def _check_loss(self) -> None:
        for name, needed in {"beta": "dpo", "reference": "dpo", "temperature": "teacher"}.items():
            if getattr(self, name) is not None and not getattr(self, needed):
                raise InputError(f"{flag(name)} is for {flag(needed)}. Add that, or leave it out.")
        if "" in (self.reference, self.teacher):
            raise InputError("--reference and --teacher name a checkpoint, but one is empty. Name it, or leave it out.")
        if self.temperature == 0:
            raise InputError("--temperature must be positive, such as 1 or 2.")
        if self.dpo and self.teacher:
            raise InputError("--dpo and --teacher are two different losses. Leave one out; DPO has --reference.")
        if self.dpo:
            refuse_for_preferences({flag(name): getattr(self, name) for name in _WITHOUT_EPOCHS})

    def _with_frozen_dtype(self, gpu: bool, earlier: Any = None) -> "Settings":
        """With the default filled in. Products in bfloat16 would round the weights to that anyway."""
        if self.frozen_dtype or not self.has_frozen_weights:
            return self
        if self.weight_dtype == "bfloat16":
            return dataclasses.replace(self, frozen_dtype="nf4" if earlier == "nf4" else "bfloat16")
        narrow = gpu and self.precision != "float32"
        return dataclasses.replace(self, frozen_dtype=earlier or ("bfloat16" if narrow else "float32"))

    def check_host_memory_limit(self, device: str | None) -> None:
        if self.host_memory_limit is not None and (self.remat not in ("auto", *OFFLOADING) or device == "cpu"):
            raise InputError("--host-memory-limit guides --remat auto on a GPU, or bounds offloading. Leave it out.")

    def _check_schedule(self) -> None:
        warmup, end = self.warmup_steps or 0, self.decay_steps or self.steps
        if warmup > end:
            raise InputError(f"--warmup-steps ({warmup}) must not exceed the schedule's {end} steps.")
        if warmup + (self.cooldown_steps or 0) > end:
            raise InputError(
                f"--cooldown-steps ({self.cooldown_steps}) must not exceed the {end - warmup} steps that the schedule "
                "has after its warm-up."
            )
        if self.lr_schedule == "wsd" and end < self.steps:
            raise InputError(
                f"With wsd the rate is 0 after --decay-steps ({end}), so the rest of the {self.steps} steps would "
                "learn nothing. Raise --decay-steps, or leave it out."
            )
