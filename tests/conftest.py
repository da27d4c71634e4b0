import gc
import os
import re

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


def pytest_configure(config):
    config.addinivalue_line("markers", "quick(*ids): the test's other cases are slow; * in an id stands for any text")
    # Imports and tracing make many small objects, and collecting them at Python's usual rate takes a tenth of the time.
    gc.set_threshold(50_000)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    cases = yield
    if isinstance(cases, list) and cases and (quick := cases[0].get_closest_marker("quick")):
        chosen = set()
        for name in quick.args:
            pattern = ".*".join(map(re.escape, name.split("*")))
            found = {case for case in cases if re.fullmatch(pattern, case.callspec.id)}
            if not found:
                pytest.fail(f"{cases[0].originalname} has no case {name!r} to mark as quick", pytrace=False)
            chosen |= found
        for case in set(cases) - chosen:
            case.add_marker("slow")
    return cases


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    ADDED.clear()
    yield
    torch.cuda.empty_cache()  # the workers share one GPU


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    os.environ["FUNCZOO_CACHE"] = str(tmp_path_factory.mktemp("cache"))
