"""The public interface, as the code has it. `python tests/interface.py` writes docs/reference.md from it."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

from parallel._jit.api import Jitted
from parallel._jit.stages import Traced
from zoo._cli.main import _COMMANDS
from zoo._data.pack.epochs import Epochs
from zoo._privacy.step import PrivateStep
from zoo._training.step.api import TrainStep

ROOT = Path(__file__).parent.parent
PACKAGES = "layers", "layers.random", "parallel", "zoo", "zoo.optim", "zoo.lora", "zoo.harness"
MADE_ELSEWHERE = "Mask", "Tokenizer", "Context"  # by functions: their constructors are private
RETURNED = {"jit": Jitted, "train_step": TrainStep, "private_step": PrivateStep, "batches": Epochs}
TORCHS = "extra_repr", "reset_parameters"  # for torch to call


def signature(f):
    """Without annotations, whose text differs between versions of Python."""
    kept = [x.replace(annotation=x.empty) for x in inspect.signature(f).parameters.values() if x.name != "self"]
    return re.sub(r"<(?:function|class) '?([\w.]+)[^>]*>", r"\1", str(inspect.Signature(kept)))


def members(cls):
    """(what follows the class's name, docstring) for each public method and property, and for all attributes."""
    own = inspect.signature(cls).parameters if cls.__name__ not in (*MADE_ELSEWHERE, "TrainState") else ()
    if fields := [name for name in inspect.get_annotations(cls) if not name.startswith("_") and name not in own]:
        yield f".{{{', '.join(fields)}}}", "Attributes."
    for name, raw in vars(cls).items():
        if (name.startswith("_") and name != "__call__") or name in TORCHS:
            continue
        if isinstance(raw, property):
            yield f".{name}", raw.__doc__
        elif inspect.isfunction(raw) or isinstance(raw, classmethod | staticmethod):
            yield f".{name}{signature(getattr(cls, name))}", getattr(cls, name).__doc__


def entries(package):
    """(name and signature, docstring) for each export and its members."""
    module = importlib.import_module(package)
    for name in sorted(module.__all__, key=str.lower):
        export = getattr(module, name)
        if inspect.ismodule(export):
            continue
        yield name + ("" if name in MADE_ELSEWHERE else signature(export)), export.__doc__
        if inspect.isclass(export) and package != "zoo.harness":  # its methods are the harness's to define
            yield from ((name + member, doc) for member, doc in members(export))
        elif name in RETURNED:
            yield from ((f"{name}(...){member}", doc) for member, doc in members(RETURNED[name]))
        if name == "jit":
            yield from ((f"jit(...).trace(...){member}", doc) for member, doc in members(Traced))


def pinned():
    """One line for each thing that a program may rely on."""
    lines = [f"{package}.{entry}" for package in PACKAGES for entry, _ in entries(package)]
    for name, command in _COMMANDS.items():
        for field in dataclasses.fields(command.Settings):
            default = "" if field.default is dataclasses.MISSING else f"={field.default!r}"
            lines.append(f"$ zoo {name} --{field.name.replace('_', '-')}{default}")
    return [re.sub(r"\w+Path\(", "Path(", line) for line in lines]


def reference():
    lines = [
        "# Reference",
        "",
        "Every public name. `help(name)` adds details and an example, which takes these names as imported.",
        "`zoo COMMAND --help` lists the flags. `T` counts tokens, and `...` stands for any leading dimensions.",
    ]
    for package in PACKAGES:
        lines += ["", f"## `{package}`", ""]
        for entry, doc in entries(package):
            summary = " ".join(inspect.cleandoc(doc or "").split("\n\n")[0].split())
            is_member = re.match(r"\w+(\(\.{3}\))?\.", entry) is not None
            name, bracket, rest = entry.partition("(")
            shown = f"`{entry}`" if is_member else f"**`{name}`**" + f"`({rest}`" * bool(bracket)
            lines.append(f"{'  ' * is_member}- {shown}" + f"<br>{summary}" * bool(summary))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    (ROOT / "docs" / "reference.md").write_text(reference())
