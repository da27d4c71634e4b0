"""Low-rank adapters, as further entries of `params`. See docs/research.md."""

from zoo.lora._adapt import add, merge
from zoo.lora._peft import load, save

__all__ = ["add", "load", "merge", "save"]
