"""The rules of the source tree."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = sorted(path for package in ("layers", "parallel", "zoo") for path in (ROOT / package).rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield node.module


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("layers", ("parallel", "zoo", "torch.distributed", "transformers")),
        ("parallel", ("zoo", "transformers")),
        ("zoo", ("torch.distributed", "triton", "transformers", "pickle")),
    ],
)
def test_imports_run_one_way(package, forbidden):
    found = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in (ROOT / package).rglob("*.py")
        for name in imports(path)
        if f"{name}.".startswith(tuple(f"{other}." for other in forbidden))
    ]
    assert found == []


def test_private_torch_interfaces_stay_in_their_folders():
    private = re.compile(r"\btorch\.(_[A-Za-z]|utils\._|fx\.experimental|distributed\._)")
    found = [str(path) for path in SOURCES if "_torch" not in str(path) and private.search(path.read_text())]
    assert found == []


def test_importing_loads_nothing_slow():
    slow = ("torch._dynamo", "torch._inductor", "torch.distributed.tensor", "datasets", "transformers", "triton")
    code = f"import sys, torch; old = set(sys.modules); import zoo; print([*set({slow}) & set(sys.modules) - old])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True, timeout=120).strip() == "[]"
