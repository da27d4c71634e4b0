import gc
import os

import pytest
import torch
from hypothesis import settings

from zoo._pretrained.families import ADDED

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # Tracing makes many small objects, and collecting them at Python's usual rate takes a tenth of the time.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    ADDED.clear()


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["FUNCZOO_CACHE"] = str(tmp_path_factory.mktemp("cache"))
