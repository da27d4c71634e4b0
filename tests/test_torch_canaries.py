"""Run these first on a new torch. They say which private names are gone, and which patches are no longer needed."""

import ast
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import parallel
from layers._core.torch import versions
from parallel._jit.backend import executable
from tests.parallel import test_jit_numbers as numbers

ROOT = Path(__file__).parent.parent
FILES = sorted([*ROOT.glob("layers/_core/torch/[a-z]*.py"), *ROOT.glob("parallel/_torch/[a-z]*.py")])


def torch_names(path):
    """The dotted names that a file imports from torch, or spells out from those."""
    nodes, imported = list(ast.walk(ast.parse(path.read_text()))), {"torch": "torch"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    imported.pop("triton", None)  # which torch only passes on
    paths = (ast.unparse(node).split(".") for node in nodes if isinstance(node, ast.Attribute))
    rooted = (parts for parts in paths if parts[0] in imported and all(map(str.isidentifier, parts)))
    return {*imported.values(), *(".".join([imported[first], *rest]) for first, *rest in rooted)}


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_name_that_is_used_still_exists(path):
    assert [name for name in sorted(torch_names(path)) if not exists(name)] == []


def test_an_untested_torch_is_warned_of(monkeypatch):
    monkeypatch.setattr(versions, "VERSION", (2, 99))
    with pytest.warns(UserWarning, match="has been tested with 2.11, .* but not with"):
        versions.warn_if_untested()
    assert versions.needs("check the code cache") and not versions.needs("keep loop order")


def cases(*names):
    def check():
        x, w = torch.randn(4, 4), torch.randn(4, 4)
        for name in names:
            assert_close(parallel.jit(numbers.CASES[name])(x, w), numbers.CASES[name](x, w))

    return check


FAULTS = {
    "keep casts": cases("rounding from float16 to bfloat16"),
    "keep loop order": numbers.test_a_loop_that_is_reshaped_for_fusing_still_waits_for_a_scatter,
    "no cumsum shortcut": cases("cumsum's dtype", "a cumsum of a constant, written to"),
}


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="these faults are in Inductor's code for the CPU")
@pytest.mark.parametrize("patch", FAULTS)
def test_a_patch_is_applied_just_where_torch_fails_without_it(patch, monkeypatch):
    needed = versions.needs(patch)
    monkeypatch.setitem(versions.PATCHES, patch, (0, 0))
    monkeypatch.setattr(executable, "_COMPILED", {})
    with torch.compiler.config.patch(force_disable_caches=True):
        try:
            FAULTS[patch]()
        except Exception:
            assert needed, "torch still has this fault"
        else:
            assert not needed, f"torch has mended this. Give its version for {patch!r} in PATCHES."


def test_dynamos_unary_operators_are_where_the_patch_looks():
    from torch._dynamo.variables import TensorVariable

    assert hasattr(TensorVariable, "nb_absolute_impl") == (versions.VERSION >= (2, 13))


NOTE_NEW_VARIABLES = """
import os, sys, threading, torch, parallel

def note(event, args):
    if event == "subprocess.Popen" and threading.current_thread() is not threading.main_thread():
        print("started")
    if event == "os.putenv" and os.fsdecode(args[0]) not in os.environ:
        print(args[0])

sys.addaudithook(note)
parallel.jit(lambda x: (x.sin().cos() @ x).tanh() + 1)(torch.ones(40, 40))
"""


@pytest.mark.slow
def test_no_variable_joins_the_environment_while_threads_start_the_compiler():
    env = {name: x for name, x in os.environ.items() if not name.startswith("_TORCHINDUCTOR")}
    env |= {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    lines = subprocess.check_output([sys.executable, "-c", NOTE_NEW_VARIABLES], env=env, text=True, timeout=300).split()
    assert set(lines[lines.index("started") :]) == {"started"}
