"""The `zoo` program."""

import os
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from parallel._jit.executable import NoCompiler
from parallel._sharding.agreement import Disagreement
from zoo._cli import evaluate, generate, plan, plot, train
from zoo._cli.config import with_file
from zoo._errors import InputError
from zoo._training.memory import ADVICE, is_out_of_memory
from zoo._training.signals import Interrupted

# Each has `Settings` and `run`.
_COMMANDS: dict[str, Any] = {"train": train, "plan": plan, "eval": evaluate, "generate": generate, "plot": plot}


def main() -> None:
    command, *flags = sys.argv[1:] or [""]
    if command not in _COMMANDS:
        print(f"usage: zoo {{{','.join(_COMMANDS)}}} [flags]; zoo COMMAND --help lists them", file=sys.stderr)
        sys.exit(0 if command in ("-h", "--help") else 2)
    run(command, flags)


def run(command: str, flags: Sequence[str], program: str | None = None) -> None:
    import tyro

    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    settings = _COMMANDS[command].Settings
    try:
        _COMMANDS[command].run(tyro.cli(settings, args=with_file(settings, flags), prog=program or f"zoo {command}"))
    except (InputError, NoCompiler, Disagreement, OSError) as error:
        _fail(str(error))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        _fail(f"Out of memory ({str(error).split('. ')[0]}). {ADVICE}" if command == "train" else str(error))
    except Interrupted:
        sys.exit(130)
    except KeyboardInterrupt:
        _fail("interrupted", 130)


def _fail(message: str, status: int = 1) -> NoReturn:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(3)  # if the first process has the same error, torchrun ends this one before it repeats it
    print(f"error: {message}", file=sys.stderr, flush=True)
    sys.exit(status)
