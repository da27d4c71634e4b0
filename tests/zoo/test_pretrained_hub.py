"""Hub names: the real SmolLM2-135M, the cache, and a stand-in for a Hub that fails."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub as hub
import pytest
import torch
import transformers
from torch.testing import assert_close

from zoo._errors import InputError
from zoo._models.config import Config
from zoo._models.model import Model
from zoo._pretrained.load import load, load_tokenizer
from zoo._pretrained.save import save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SMOL = "HuggingFaceTB/SmolLM2-135M"
TEXT = "def mean(values):\n    return sum(values) / len(values)\n\nThe capital of France is Paris. " * 4


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture
def revisions(cache):
    """Two revisions of "owner/model" in the cache, whose files are links as the client leaves them."""
    model = Model(Config(vocab_size=9, dim=8, layers=1, heads=2, kv_heads=1, head_dim=4, mlp_dim=8))
    root, params = cache / "models--owner--model", {"main": model.init(seed=0), "v1": model.init(seed=1)}
    (root / "refs").mkdir(parents=True)
    for revision, commit in (("main", "a" * 40), ("v1", "b" * 40)):
        save(model, params[revision], root / "blobs" / revision)
        (root / "refs" / revision).write_text(commit)
        (root / "snapshots" / commit).mkdir(parents=True)
        for blob in (root / "blobs" / revision).iterdir():
            (root / "snapshots" / commit / blob.name).symlink_to(blob)
    return params


def fail_with(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def test_smollm2_matches_transformers_without_a_warning(tmp_path):
    model, params = load(SMOL)
    tokenizer = load_tokenizer(SMOL)
    tokens = torch.tensor([tokenizer.encode(TEXT)])
    save(model, params, tmp_path, tokenizer=tokenizer)
    with torch.no_grad():
        logits = model(params, tokens)
        for name in (SMOL, tmp_path):
            assert transformers.AutoTokenizer.from_pretrained(name).encode(TEXT) == tokens[0].tolist()
            oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            assert_close(logits, oracle(tokens).logits, rtol=0, atol=1e-3)
    (tmp_path / "model.safetensors").unlink()  # pytest keeps its folders


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_close_to_the_result():
    script = f"""
import re, sys, torch
from zoo._pretrained.load import load
assert "huggingface_hub" not in sys.modules and "transformers" not in sys.modules
memory = lambda key: int(re.search(key + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = memory("VmRSS")
for dtype in (torch.float16, torch.float32):  # the smaller first: the peak never falls
    size = sum(p.nbytes for p in load({SMOL!r}, dtype=dtype)[1].values())
    print((memory("VmHWM") - before) / size)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    ratios = [float(line) for line in done.stdout.split()]
    assert len(ratios) == 2 and all(0.9 < ratio < 1.3 for ratio in ratios), ratios


def test_a_download_serves_offline_and_the_tokenizer_needs_no_weights(cache, monkeypatch):
    expected = load_tokenizer(SMOL)._fingerprint
    assert not list(cache.rglob("*.safetensors"))
    monkeypatch.setattr(hub, "model_info", fail_with(ConnectionError("no network")))
    assert load_tokenizer(SMOL)._fingerprint == expected


@pytest.mark.parametrize("revision", [None, "v1", "b" * 40])
def test_revisions_from_the_cache(revisions, revision, monkeypatch):
    monkeypatch.setattr(hub, "model_info", fail_with(ConnectionError("no network")))
    assert_close(load("owner/model", revision=revision)[1], revisions["v1" if revision else "main"], rtol=0, atol=0)


def test_all_files_come_from_the_commit_that_the_revision_named(revisions, cache, monkeypatch):
    def model_info(name, revision, timeout):
        files = [SimpleNamespace(rfilename=file) for file in ("config.json", "model.safetensors", "pytorch_model.bin")]
        return SimpleNamespace(sha={"v1": "b" * 40}[revision], siblings=files)

    def download(name, file, revision):  # the branch has moved since
        return cache / "models--owner--model" / "snapshots" / {"v1": "a" * 40}.get(revision, revision) / file

    monkeypatch.setattr(hub, "model_info", model_info)
    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert_close(load("owner/model", revision="v1")[1], revisions["v1"], rtol=0, atol=0)


def test_a_cache_without_the_weights_says_so(revisions, cache, monkeypatch):
    monkeypatch.setattr(hub, "model_info", fail_with(hub.errors.OfflineModeIsEnabled()))
    next(cache.glob("*/snapshots/a*/model.safetensors")).unlink()
    with pytest.raises(InputError, match=r"no weights.*cached files.*HF_HUB_OFFLINE"):
        load("owner/model")


def refusal(kind, status):
    error = kind.__new__(kind)  # the constructor differs between versions of the client
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (refusal(hub.errors.RepositoryNotFoundError, 401), "Check the spelling"),
        (refusal(hub.errors.RevisionNotFoundError, 404), "no such revision"),
        (refusal(hub.errors.GatedRepoError, 403), "gated"),
        (hub.errors.OfflineModeIsEnabled(), "HF_HUB_OFFLINE"),
        (TimeoutError("timed out"), "timed out.*network"),
    ],
)
def test_an_unknown_name_gives_one_line_and_is_not_retried(cache, monkeypatch, error, message):
    monkeypatch.setattr(hub, "model_info", fail_with(error))
    monkeypatch.setattr(hub, "hf_hub_download", lambda *args, **kwargs: pytest.fail("tried to download"))
    with pytest.raises(InputError, match=rf"^Cannot find owner/absent at revision 'v2'.*{message}.*\Z"):
        load("owner/absent", revision="v2")
