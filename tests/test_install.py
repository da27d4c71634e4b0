"""The package as a user installs it, away from the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = "layers", "parallel", "zoo"


def run(*command, cwd, status=0):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # A copy, as a build leaves files behind that would get into the next one.
    shutil.copytree(ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "./source", cwd=folder)
    return next(folder.glob("funczoo-*-py3-none-any.whl"))


def test_the_wheel_holds_the_packages_and_trains_under_torchrun(wheel, tmp_path):
    names = zipfile.ZipFile(wheel).namelist()
    sources = {path.relative_to(ROOT).as_posix() for name in PACKAGES for path in (ROOT / name).rglob("*.py")}
    sources |= {"zoo/_data/tokenize/chat/chatml.jinja"}
    assert {name for name in names if ".dist-info/" not in name} == sources | {f"{name}/py.typed" for name in PACKAGES}
    assert any(name.endswith("/LICENSE") for name in names)

    # A new environment that borrows the dependencies. It reads none of their .pth files, so not the checkout's.
    python, work = tmp_path / "venv/bin/python", tmp_path / "work"
    work.mkdir()
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv", cwd=work)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel, cwd=work)
    (own,) = (tmp_path / "venv/lib").glob("*/site-packages")
    (own / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    assert str(own) in run(python, "-c", "import importlib.util as u; print(u.find_spec('zoo').origin)", cwd=work)

    torchrun = python, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, "--no-python"
    small = "--steps", 2, "--max-length", 64, "--buckets", 1, "--no-compile", "--device", "cpu"
    run(*torchrun, python.with_name("zoo"), "train", *small, "--data", ROOT / "LICENSE", "--out", "run", cwd=work)
    first, second = map(json.loads, (work / "run/metrics.jsonl").read_text().splitlines())
    assert second["loss"] < first["loss"] and (work / "run/final/model.safetensors").is_file()


@pytest.mark.parametrize(("own", "imported"), [("layers", "zoo"), ("layers", "parallel"), ("parallel", "zoo")])
@pytest.mark.parametrize("form", ["{}.py", "{}/__init__.py"])
def test_a_file_that_shadows_a_package_is_named(own, imported, form, tmp_path):
    path = tmp_path / form.format(own)
    path.parent.mkdir(exist_ok=True)
    path.write_text("raise SystemExit('it must not run')")
    code = f"import sys; sys.path.append({str(ROOT)!r}); import {imported}"
    output = run(sys.executable, "-c", code, cwd=tmp_path, status=1)
    assert f"ImportError: {tmp_path / own}" in output and f"hides funczoo's package `{own}`" in output
