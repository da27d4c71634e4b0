"""Models, checkpoints, data and training."""

from zoo import _shadowing  # noqa: F401

# isort: split
from layers._core import register_package as _register_package
from zoo import lora, optim
from zoo._activations import activations, patch
from zoo._data.pack.batches import batches
from zoo._data.tokenize.tokenizer import Tokenizer
from zoo._generation.cache import Cache
from zoo._generation.generate import generate
from zoo._models.batch import Batch
from zoo._models.config import Config
from zoo._models.distillation import distillation_loss, map_logits
from zoo._models.groups import Groups
from zoo._models.losses import balancing_loss, loss, next_token_loss, token_losses
from zoo._models.model import Model
from zoo._models.preferences import completion_logprobs, dpo_loss
from zoo._models.presets import preset
from zoo._models.scores import scores
from zoo._pretrained.custom import add_family
from zoo._pretrained.load import load, load_tokenizer
from zoo._pretrained.save import save
from zoo._pretrained.vocabulary import add_tokens
from zoo._privacy.norms import per_example_norms
from zoo._privacy.step import private_step
from zoo._training.checkpoint.loading import load_state
from zoo._training.checkpoint.saving import save_state
from zoo._training.run.loop import train
from zoo._training.step.api import train_step
from zoo._training.step.state import TrainState

_register_package(__name__)

__all__ = [
    "Batch",
    "Cache",
    "Config",
    "Groups",
    "Model",
    "Tokenizer",
    "TrainState",
    "activations",
    "add_family",
    "add_tokens",
    "balancing_loss",
    "batches",
    "completion_logprobs",
    "distillation_loss",
    "dpo_loss",
    "generate",
    "load",
    "load_state",
    "load_tokenizer",
    "lora",
    "loss",
    "map_logits",
    "next_token_loss",
    "optim",
    "patch",
    "per_example_norms",
    "preset",
    "private_step",
    "save",
    "save_state",
    "scores",
    "token_losses",
    "train",
    "train_step",
]
