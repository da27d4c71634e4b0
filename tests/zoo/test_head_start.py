"""Starting the compiler while weights travel."""

import signal
import threading
import time

import pytest

import zoo
from zoo import _head_start


@pytest.mark.parametrize(
    ("preset", "device", "mesh", "imports"),
    [
        ("1b", "cuda:0", None, 1),
        ("1b", "cpu", None, 0),
        ("1b", None, None, 0),
        ("1b", "cuda", 1, 0),
        ("tiny", "cuda", None, 0),
    ],
)
def test_only_large_weights_for_one_gpu_start_it_and_it_ends_with_them(preset, device, mesh, imports, monkeypatch):
    threads, masks = [], []
    monkeypatch.setattr(
        _head_start, "prepare_for_gpu", lambda: masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
    )
    monkeypatch.setattr(
        _head_start, "import_compiler", lambda: (time.sleep(0.05), threads.append(threading.get_ident()))
    )
    with pytest.raises(KeyError), _head_start.head_start(zoo.Model(zoo.preset(preset)).shapes, device, mesh):
        raise KeyError
    assert len(threads) == imports and threading.get_ident() not in threads
    assert [signal.SIGTERM in mask for mask in masks] == [True] * imports
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ())
