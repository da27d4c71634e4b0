"""The `zoo` program."""

import io
import os
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from parallel._internal import Disagreement, IndivisibleHeads, Miscompiled, NoCompiler, note_failure
from zoo._cli import evaluate, export, generate, plan, plot, preview, train
from zoo._cli.parse import parse
from zoo._errors import InputError, printable
from zoo._training.run.signals import Interrupted
from zoo._training.step.memory import ADVICE, is_out_of_memory

# Each has `Settings` and `run`.
_COMMANDS: dict[str, Any] = {
    "train": train,
    "data": preview,
    "plan": plan,
    "eval": evaluate,
    "export": export,
    "generate": generate,
    "plot": plot,
}


def main() -> None:
    command, *flags = sys.argv[1:] or [""]
    if command not in _COMMANDS:
        print(f"usage: zoo {{{','.join(_COMMANDS)}}} [flags]; zoo COMMAND --help lists them", file=sys.stderr)
        for name, module in _COMMANDS.items():
            print(f"  {name:10}{module.Settings.__doc__}", file=sys.stderr)
        sys.exit(0 if command in ("-h", "--help") else 2)
    start(command, flags)


def start(command: str, flags: Sequence[str], program: str | None = None) -> None:
    """`run`, in a process of its own. torch reads the allocator's options when CUDA starts."""
    if not any(name in os.environ for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")):
        # Without it, a nearly full card's memory fragments, and a step that fits can fail.
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    run(command, flags, program)


def run(command: str, flags: Sequence[str], program: str | None = None) -> None:
    warnings.formatwarning = lambda message, *_, **__: printable(f"warning: {message}\n")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error is
    try:
        _COMMANDS[command].run(parse(_COMMANDS[command].Settings, flags, program or f"zoo {command}"))
    except (InputError, NoCompiler, Miscompiled, Disagreement, IndivisibleHeads, OSError) as error:
        _fail(str(error))
    except UnicodeEncodeError as error:  # from a library that takes only such paths
        _fail(f"{error.object:.300} is not UTF-8. Rename it.")
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).split(". ")[0]
        _fail(f"Out of memory{f' ({cause})' * bool(cause)}." + f" {ADVICE}" * (command == "train"))
    except Interrupted:
        sys.exit(130)
    except KeyboardInterrupt:
        _fail("interrupted", 130)


def _fail(message: str, status: int = 1) -> NoReturn:
    note_failure()
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(3)  # if rank 0 has the same error, torchrun ends this process meanwhile, so it prints once
    print(printable(f"error: {message}"), file=sys.stderr, flush=True)
    sys.exit(status)
