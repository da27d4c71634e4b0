"""The command line chooses the options of CUDA's allocator, unless the user has."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from zoo._cli import main, train

ROOT = Path(__file__).parent.parent.parent
NAMES = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
CLEAN = {name: x for name, x in os.environ.items() if name not in NAMES}


@pytest.mark.parametrize("given", [{}, *({name: x} for name in NAMES for x in ("max_split_size_mb:64", ""))])
@pytest.mark.parametrize("how", ["train.py", "zoo train", "a call"])
def test_a_command_defaults_to_expandable_segments(how, given, monkeypatch):
    seen = {}
    monkeypatch.setattr(os, "environ", CLEAN | given)
    monkeypatch.setattr(sys, "argv", how.split())
    monkeypatch.setattr(train, "run", lambda _: seen.update({x: os.environ[x] for x in NAMES if x in os.environ}))
    if how == "a call":
        main.run("train", [])
    else:
        runpy.run_path(ROOT / ("train.py" if how == "train.py" else "zoo/__main__.py"), run_name="__main__")
    assert seen == (given if given or how == "a call" else {NAMES[1]: "expandable_segments:True"})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_run_on_a_gpu_has_expandable_segments(tmp_path):
    """In a new process, which imports torch before the command sets the variable."""
    code = "import torch, zoo._cli.main as cli; cli.main(); torch.ones(1, device='cuda'); "
    code += "print(any(x['is_expandable'] for x in torch.cuda.memory_snapshot()))"
    flags = "--steps 2 --max-length 64 --tokens-per-step 64 --buckets 1 --no-compile --data LICENSE"
    command = [sys.executable, "-c", code, "train", *flags.split(), "--out", str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, env=CLEAN, capture_output=True, text=True, timeout=300)
    assert done.stdout.split()[-1:] == ["True"], done.stderr
