"""What a program may rely on. A line of interface.txt never goes: it may only gain arguments that have defaults."""

import importlib
import inspect
import sys
from pathlib import Path

import pytest

from tests import interface


def test_names_signatures_and_flags_are_pinned():
    assert sorted(interface.pinned()) == sorted(Path(__file__).with_name("interface.txt").read_text().splitlines())


def test_the_reference_is_current():
    page = interface.ROOT / "docs" / "reference.md"
    assert page.read_text() == interface.reference(), "Run: python tests/interface.py"


@pytest.mark.parametrize("package", interface.PACKAGES)
def test_nothing_is_exported_by_accident(package):
    module = importlib.import_module(package)
    public = {name for name in vars(module) if not name.startswith("_")}
    assert public - {"harness", "random"} == set(module.__all__)
    files = {path.stem for path in Path(inspect.getfile(module)).parent.iterdir() if not path.name.startswith("_")}
    assert files - {"harness", "random", "py"} <= set(module.__all__)
    assert not sys.stdlib_module_names & set(module.__all__)  # `import *` would replace a program's own import


@pytest.mark.parametrize("package", interface.PACKAGES)
def test_everything_public_is_documented(package):
    assert [entry for entry, doc in interface.entries(package) if not doc] == []
