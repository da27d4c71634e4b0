"""`--epochs`, as a number of steps."""

import dataclasses
import math
from fractions import Fraction

from zoo._cli.data import Data
from zoo._cli.settings import Settings
from zoo._data.pack.epochs import Epochs
from zoo._errors import InputError


def in_steps(settings: Settings, data: Data) -> Settings:
    """With --steps in place of --epochs. Each epoch has the same steps, and a part of a step counts as one."""
    if settings.epochs is None:
        return settings
    assert isinstance(data.batches, Epochs)  # `validate` refuses all else
    steps = math.ceil(Fraction(str(settings.epochs)) * data.batches.steps_per_epoch)  # as floats, 1.1 × 50 is over 55
    counted = dataclasses.replace(settings, steps=steps, epochs=None)
    try:
        counted.validate()
    except InputError as error:
        raise InputError(f"--epochs {settings.epochs:g} is {steps:.20g} steps. {error}") from None
    return counted
