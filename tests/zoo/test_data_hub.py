"""Names on the Hub, through the real clients and a local server that stands in for it.

The clients read their address when they are imported, so the checks run in a process of their own.
"""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.parse
from pathlib import Path

import pytest

from tests.zoo.stand_in_hub import QuietHandler

CARD = """---
configs:
- config_name: en
  data_files: [{split: train, path: en/train-*}, {split: test, path: en/test.jsonl}]
- config_name: fr
  data_files: [{split: train, path: fr/train.jsonl}]
---"""
OLD, NEW = "a" * 40, "b" * 40
TEXTS = {"en/train-0.jsonl": ["one", "two"], "en/train-1.jsonl": ["three"], "en/test.jsonl": ["test"]}
COMMITS = {OLD: TEXTS | {"fr/train.jsonl": ["un"]}, NEW: TEXTS | {"fr/train.jsonl": ["deux"]}}


class Hub(QuietHandler):
    main, down, requests = OLD, False, 0
    refusals = ()  # the numbers of the requests that are refused as too many

    def do_GET(self):
        Hub.requests += 1
        path = urllib.parse.unquote(self.path.partition("?")[0])
        if Hub.down or "/datasets/owner/words" not in path:
            return self.answer(b"", 503 if Hub.down else 404, {"X-Error-Code": "" if Hub.down else "RepoNotFound"})
        if Hub.requests in Hub.refusals:
            return self.answer(b"", 429, {"Retry-After": "0"})
        _, action, revision, name = [*path.partition("/owner/words")[2].split("/", 3), "", "", ""][:4]
        commit = Hub.main if revision in ("", "main") else revision
        if commit not in COMMITS:
            return self.answer(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        files = {key: "".join(json.dumps({"text": t}) + "\n" for t in texts) for key, texts in COMMITS[commit].items()}
        files["README.md"] = CARD
        entries = [{"type": "file", "path": key, "size": len(text), "oid": "0"} for key, text in files.items()]
        entries += [{"type": "directory", "path": key, "oid": "0"} for key in ("en", "fr")]
        if action in ("", "revision"):
            return self.answer(json.dumps({"id": "owner/words", "sha": commit}).encode())
        if action == "paths-info":
            asked = urllib.parse.unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            paths = urllib.parse.parse_qs(asked).get("paths") or json.loads(asked)["paths"]
            return self.answer(json.dumps([entry for entry in entries if entry["path"] in paths]).encode())
        if action == "tree":
            deep = "recursive=true" in self.path.lower()
            below = [e for e in entries if os.path.dirname(e["path"]) == name or (deep and not name)]
            return self.answer(json.dumps(below).encode())
        if name not in files:
            return self.answer(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = files[name].encode()
        headers = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": commit}
        if wanted := self.headers["Range"]:
            start, end = wanted.removeprefix("bytes=").split("-")
            content = content[int(start) : int(end or len(content)) + 1]
        self.answer(content, 206 if wanted else 200, headers)

    do_HEAD = do_POST = do_GET


def check():
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
    strays = []

    def only_the_server(event, args):
        if event == "socket.getaddrinfo" and args[:2] != server.server_address:
            strays.append(args)
            raise OSError("This test talks to its own server only.")

    sys.addaudithook(only_the_server)

    import zoo
    from parallel import Buckets
    from zoo._cli.data import TrainingDataSettings, training_data
    from zoo._errors import InputError

    tokenizer = zoo.Tokenizer.bytes()

    def texts(batches):
        joined = "".join(tokenizer.decode(batch.tokens[batch.segments >= 0]) for batch in batches)
        return sorted(joined.split("<|endoftext|>")[:-1])

    def read(source, **options):
        return texts(zoo.batches(source, tokenizer, Buckets([64]), **options))

    Hub.refusals = 1, 3, 4
    assert read("owner/words:en") == read("owner/words:en", streaming=True) == ["one", "three", "two"]
    assert read("owner/words:en:train[:1]") == ["one"]
    Path("local.txt").write_text("here")
    assert read(["owner/words:fr", "local.txt", "owner/words:en:test"]) == ["here", "test", "un"]
    settings = TrainingDataSettings(data=(Path("owner/words:fr"),), eval_data=(Path("owner/words:en:test"),))
    assert texts(training_data(settings, tokenizer, 257, 0, 1).held_out) == ["test"]

    before = Hub.requests
    assert (read("owner/words:fr"), Hub.requests - before) == (["un"], 1)
    Hub.main = NEW
    assert (read("owner/words:fr"), read(f"owner/words@{OLD}:fr")) == (["deux"], ["un"])
    for name, message in [
        ("owner/words", r"\['en', 'fr'\].*owner/words:CONFIG:SPLIT"),
        ("owner/words:de", r"'de' not found.*\['en', 'fr'\]"),
        ("owner/words:en:validation", "the splits train, test"),
        ("owner/words@v9:en", "no revision 'v9'"),
        ("owner/typo", "no file or folder 'owner/typo', and the Hub offers no such data set"),
    ]:
        with pytest.raises(InputError, match=message):
            read(name)

    Hub.down = True
    with pytest.warns(UserWarning, match="cannot be reached"):
        assert read("owner/words:fr") == ["deux"]
        with pytest.raises(InputError, match="cannot be reached"):
            read("owner/words:de")
    assert strays == []


def test_names_with_config_split_and_revision_downloaded_streamed_and_cached(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
    env |= {"HF_HOME": str(tmp_path), "FUNCZOO_CACHE": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
    done = subprocess.run(
        [sys.executable, __file__], env=env, cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr[-5000:]


if __name__ == "__main__":
    check()
