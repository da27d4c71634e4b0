"""The optimizer and the step that the flags of `zoo train` ask for."""

from torch import Tensor

import parallel
import zoo
from layers._core import OFFLOADING
from zoo._cli import lean, resume
from zoo._cli.model import ModelChoice
from zoo._cli.settings import Settings
from zoo._models.matrices import is_hidden_matrix, is_matrix
from zoo._training.step.api import Loss, TrainStep
from zoo.lora._layer import is_adapter


def make_optimizer(settings: Settings, chosen: ModelChoice) -> zoo.optim.Optimizer:
    """`settings` come from `resume.resolved`, so the learning rate and the warm-up are set."""
    lr, decay = resume.schedule(resume.recorded(settings)), settings.weight_decay
    update = zoo.optim.adamw(lr, betas=(0.9, 0.95), weight_decay=decay, decay=is_matrix, **lean.storage(settings))
    if settings.optimizer == "muon":
        muon = zoo.optim.muon(lr, weight_decay=decay, match_adamw=True, **lean.storage(settings))
        trained = [*chosen.unfrozen, *filter(is_adapter, chosen.model.shapes)]
        others = [name for name in trained if not _for_muon(name, chosen.model._module.get_parameter(name))]
        update = muon if settings.lora_rank and not others else zoo.optim.partition(_for_muon, muon, update)
    return zoo.optim.chain(zoo.optim.clip_by_global_norm(settings.clip), update)


def _for_muon(name: str, weight: Tensor) -> bool:
    return weight.ndim == 2 if is_adapter(name) else is_hidden_matrix(name, weight)


def make_step(
    settings: Settings, model: zoo.Model, optimizer: zoo.optim.Optimizer, mesh: parallel.Mesh, loss: Loss | None
) -> TrainStep:
    needs_trace = settings.memory_limit is not None or settings.remat in OFFLOADING or settings.offload_optimizer
    mode = settings.compile_mode(mesh) or ((needs_trace or settings.host_memory_limit is not None) and "trace")
    return zoo.train_step(
        model.with_options(layout=settings.layout, strategy=settings.strategy),
        optimizer,
        mesh if mesh.size > 1 else None,
        loss=loss,
        remat="none" if settings.remat == "auto" and not mode else settings.remat,
        memory_limit=settings.memory_limit,
        precision=lean.precision(settings, mesh),
        accumulate=settings.accumulate,
        donate=True,
        host_memory_limit=settings.host_memory_limit,
        compile=mode,
        check=settings.check,
        grad_dtype=lean.dtype(settings.grad_dtype),
        dropout=settings.dropout or 0.0,
        lora_dropout=settings.lora_dropout or 0.0,
    )
