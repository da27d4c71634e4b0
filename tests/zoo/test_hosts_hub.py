"""A busy Hub, and ranks with caches of their own, through the real client and a local server that stands in for it."""

import email.utils
import functools
import hashlib
import http.server
import json
import os
import sys
import threading
import time
from pathlib import Path

import huggingface_hub as hub
import pytest
from torch.testing import assert_close

import parallel
import zoo
from parallel._internal import Channel
from tests.forked import Job
from tests.ranks import run_ranks
from tests.zoo.stand_in_hub import QuietHandler
from zoo._cli.model import ModelSettings, choose_model
from zoo._data.read.hub import find_commit, hub_name, same_commits
from zoo._errors import InputError

OLD, NEW = "a" * 40, "b" * 40
MODEL = zoo.Model(zoo.preset("tiny", dim=8, layers=1, heads=2, kv_heads=1, head_dim=4, mlp_dim=8))
WEIGHTS = {OLD: functools.partial(MODEL.init, 0), NEW: functools.partial(MODEL.init, 1)}


class Hub(QuietHandler):
    """Of one process. It refuses a request to its API for each set of headers in `refusals`."""

    main, refusals, folder = OLD, [], None

    def do_GET(self):
        commit = next((each for each in WEIGHTS if each in self.path), Hub.main)
        if self.path.startswith("/api/") and Hub.refusals:
            return self.answer(b"", 429, Hub.refusals.pop(0))
        if self.path.startswith("/api/"):
            files = [{"rfilename": name} for name in os.listdir(Hub.folder / commit)]
            return self.answer(json.dumps({"id": "owner/name", "sha": commit, "siblings": files}).encode())
        content = (Hub.folder / commit / self.path.rpartition("/")[2]).read_bytes()
        self.answer(content, 200, {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit})

    do_HEAD = do_GET


def serve(folder):
    """Points this process's client at a server and a cache of its own."""

    def only_loopback(event, args):
        if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
            raise OSError("This test talks to its own server only.")

    Hub.folder = Path(folder, os.environ["RANK"])
    for commit, weights in WEIGHTS.items():
        zoo.save(MODEL, weights(), Hub.folder / commit, tokenizer=zoo.Tokenizer.bytes())
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    sys.addaudithook(only_loopback)
    api = hub.HfApi(endpoint=f"http://127.0.0.1:{server.server_port}", token=False)
    hub.model_info, hub.dataset_info = api.model_info, api.dataset_info
    hub.hf_hub_download = functools.partial(hub.hf_hub_download, endpoint=api.endpoint, token=False)
    hub.constants.ENDPOINT, hub.constants.HF_HUB_CACHE = api.endpoint, str(Hub.folder / "cache")
    hub.constants.HUGGINGFACE_CO_URL_TEMPLATE = api.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    hub.constants.HF_HUB_DISABLE_TELEMETRY = True


def busy(folder):
    serve(folder)
    for_an_hour, waits = {"Retry-After": "3600"}, []
    Hub.refusals = [for_an_hour]
    with pytest.raises(InputError, match=r"too many requests\. Try again later"):
        zoo.load("owner/name")

    time.sleep = waits.append
    date = email.utils.formatdate(time.time() + 101, usegmt=True)
    Hub.refusals = [{"Retry-After": "7"}, {"Retry-After": date}, {"RateLimit": '"api";r=0;t=50'}, {"Retry-After": "?"}]
    assert_close(zoo.load("owner/name")[1], WEIGHTS[OLD]())
    assert all(asked <= x <= 1.25 * asked for x, asked in zip(waits, (7, 98, 50, 8), strict=True)), waits

    Hub.main, Hub.refusals = NEW, [{"Retry-After": "0"}] * 9  # one more than is retried
    with pytest.warns(UserWarning, match=f"Taking {OLD} from the cache"):
        assert_close(zoo.load("owner/name")[1], WEIGHTS[OLD]())
    Hub.refusals = [{"Retry-After": "1"}]
    assert_close(zoo.load("owner/name")[1], WEIGHTS[NEW]())
    Hub.refusals = [{"Retry-After": "1"}]
    assert find_commit(hub_name("owner/name")) == NEW


def test_a_refused_request_is_retried_when_the_hub_says(tmp_path):
    assert "Trying again in 7 s" in Job(busy, tmp_path).finish()


def one_commit(folder):
    mesh = parallel.Mesh(data=2)
    serve(folder)
    zoo.load("owner/name")  # both caches have the old commit

    # Rank 0 is left with its cache, and rank 1 hears of the new commit.
    Hub.main, Hub.refusals = NEW, [{"Retry-After": "3600"}] * (mesh.rank == 0)
    assert_close(parallel.gather(zoo.load("owner/name", mesh=mesh)[1]), WEIGHTS[NEW]())

    # The branch moves between their requests.
    Hub.main = [OLD, NEW][mesh.rank]
    assert_close(
        choose_model(ModelSettings(model="owner/name"), 0, Channel(mesh), device="cpu").params(), WEIGHTS[OLD]()
    )
    with same_commits(["owner/name:en", "LICENSE"], Channel(mesh)):
        assert find_commit(hub_name("owner/name:en")) == OLD
    assert find_commit(hub_name("owner/name:en")) == Hub.main


def test_all_ranks_take_one_commit(tmp_path):
    run_ranks(one_commit, 2, tmp_path)
