"""Every notebook runs, and is stored with its results."""

import math
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty

import nbclient
import nbformat
import pytest
from jupyter_client.channels import AsyncZMQSocketChannel

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def pictures(notebook):
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in data or "image/svg+xml" in data for data in shown)


@pytest.fixture(autouse=True)
def _poll_each_second(monkeypatch):
    """Now and then the client is not woken by a reply, and finds it only when its wait runs out."""
    get_msg = AsyncZMQSocketChannel.get_msg

    async def in_slices(channel, timeout=None):
        end = time.monotonic() + (math.inf if timeout is None else timeout)
        while (left := end - time.monotonic()) > 1:
            with suppress(Empty):
                return await get_msg(channel, 1)
        return await get_msg(channel, max(left, 0))

    monkeypatch.setattr(AsyncZMQSocketChannel, "get_msg", in_slices)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_shows_its_plots(path, tmp_path, monkeypatch):
    monkeypatch.setenv("FUNCZOO_QUICK", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(path, 4)
    stored = pictures(notebook)
    nbclient.NotebookClient(notebook, timeout=400, resources={"metadata": {"path": str(tmp_path)}}).execute()
    assert pictures(notebook) == stored > 0
