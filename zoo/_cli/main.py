"""The `zoo` program."""

import os
import sys
import time
import warnings
from collections.abc import Sequence
from typing import NoReturn

from parallel._jit.executable import NoCompiler
from parallel._sharding.agreement import Disagreement
from zoo._cli.settings import Settings
from zoo._cli.train import run
from zoo._errors import InputError


def main() -> None:
    command, *flags = sys.argv[1:] or [""]
    if command != "train":
        print("usage: zoo train [flags]; zoo train --help lists them", file=sys.stderr)
        sys.exit(0 if command in ("-h", "--help") else 2)
    train(flags, "zoo train")


def train(flags: Sequence[str], program: str) -> None:
    import tyro

    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        run(tyro.cli(Settings, args=flags, prog=program))
    except (InputError, NoCompiler, Disagreement, OSError) as error:
        _fail(str(error))
    except KeyboardInterrupt:
        _fail("interrupted", 130)


def _fail(message: str, status: int = 1) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(3)  # if the first process has the same error, torchrun ends this one before it repeats it
    print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(status)
