"""The examples in docstrings, the README and the manual all run."""

import doctest
import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import layers
import parallel
import zoo
import zoo.harness

ROOT = Path(__file__).parent.parent
PACKAGES = layers, parallel, zoo
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for package in PACKAGES
    for path in sorted((ROOT / package.__name__).rglob("*.py"))
    if ">>>" in path.read_text()
]
PAGES = [
    path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if "```python" in path.read_text()
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_docstring_examples(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {name: getattr(package, name) for package in PACKAGES for name in package.__all__}
    scope |= {package.__name__: package for package in (*PACKAGES, torch)} | {"random": layers.random}
    for package in zoo.optim, zoo.lora, zoo.harness:
        if name.startswith(package.__name__):
            scope |= {export: getattr(package, export) for export in package.__all__}
    module = importlib.import_module(name)
    result = doctest.testmod(module, globs=scope, optionflags=doctest.NORMALIZE_WHITESPACE)
    assert result.attempted and not result.failed


def test_every_export_has_an_example():
    exports = [
        getattr(package, name) for package in (*PACKAGES, zoo.optim, zoo.lora, zoo.harness) for name in package.__all__
    ]
    assert [x.__name__ for x in exports if callable(x) and ">>>" not in (x.__doc__ or "")] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_pages_run(page, tmp_path, monkeypatch, capsys):
    """A block of text right after a block of Python is what that prints."""
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```python\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", page.read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    scope = {"__name__": "__main__"}
    for block, shown in blocks:
        exec(compile(block, page.name, "exec"), scope)
        printed = capsys.readouterr().out
        assert not shown or printed == shown


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_tutorial_fine_tunes_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    section = (ROOT / "docs/tutorial.md").read_text().partition("## 8.")[2]
    data, script = re.findall(r"^```python[^\n]*\n(.*?)^```", section, re.DOTALL | re.MULTILINE)
    exec(data, {})
    Path("finetune.py").write_text(script)
    for command in re.findall(r"^```sh\n(.*?)^```", section, re.DOTALL | re.MULTILINE)[0].splitlines():
        program, *arguments = shlex.split(command.replace("torchrun", "torch.distributed.run"))
        done = subprocess.run([sys.executable, "-m", program, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "12 + 7? That makes" in done.stdout


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    broken = [
        f"{page.name}: {file}#{anchor}"
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb"))
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())
        if not (target := page.parent / (file or page.name)).exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []
