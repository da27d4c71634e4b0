"""The recurrences' kernels, against a loop over tokens in float64. Without a GPU, Triton's interpreter runs them.

There most cases are in float32, which a GPU's kernels do not take, since it shows smaller faults.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from layers._recurrent import triton_kernels
from tests.layers import recurrence
from tests.layers.interpreter import teach_bfloat16

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
SMALL = 1, 1, 16, 16  # key heads, heads, keys, values
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
each_kind = pytest.mark.parametrize("erases", [True, False], ids=["delta", "ssd"])


@pytest.fixture(autouse=True)
def _with_bfloat16_and_nan_in_unwritten_memory(monkeypatch):
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **more: new_empty(*args, **more).fill_(torch.nan))
    teach_bfloat16(monkeypatch)


def starts_at(length, *rows):
    starts = torch.zeros(len(rows), length, dtype=torch.bool, device=DEVICE)
    for row, tokens in zip(starts, rows, strict=True):
        row[list(tokens)] = True
    return starts


def most(dtype):
    return 2e-6 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps


def check(arguments):
    errors = recurrence.errors(recurrence.results(triton_kernels, arguments), recurrence.exact(arguments))
    assert max(errors.values()) < most(arguments[3].dtype), errors


@each_kind
@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 200])
@pytest.mark.quick("1-delta", "65-ssd")
def test_any_length(erases, length):
    check(recurrence.problem(starts_at(length, []), SMALL, DTYPE, erases))


@each_kind
@pytest.mark.parametrize("sizes", [(2, 4, 5, 3), (1, 2, 72, 67), (1, 3, 200, 130), (1, 1, 9, 1)], ids=str)
@pytest.mark.quick("(1, 2, 72, 67)-delta")
def test_any_widths(erases, sizes):
    check(recurrence.problem(starts_at(70 if GPU else 9, [], [3]), sizes, DTYPE, erases))


@each_kind
@pytest.mark.parametrize(
    "rows",
    [[(20, 21, 22, 63, 129)], [(0, 64), (65, 127, 128), ()], [range(131)]],
    ids=["inside", "at the edges", "one token each"],
)
@pytest.mark.quick("inside-*")
def test_documents_start_anywhere(erases, rows):
    check(recurrence.problem(starts_at(131, *rows), SMALL, DTYPE, erases))


@each_kind
def test_the_final_state_alone(erases):
    check(recurrence.problem(starts_at(66, []), SMALL, DTYPE, erases, reads=False))


@each_kind
@pytest.mark.parametrize("rate", [0, 3, 30, 1e6])
@pytest.mark.quick("30-delta")
def test_any_decay(erases, rate):
    """Every third token decays at this rate. The rates' gradient is log_decay's times log_decay, which can be huge."""
    arguments = recurrence.problem(starts_at(100, []), SMALL, DTYPE, erases)
    log_decay = arguments[4]
    log_decay[:, 1::3] *= rate / 0.05
    got, wanted = recurrence.results(triton_kernels, arguments), recurrence.exact(arguments)
    for results in got, wanted:
        results["d_rate"] = results["d_log_decay"] * log_decay
    errors = recurrence.errors(got, wanted)
    # Sums of logarithms reach 2¹⁰ in float32, and their differences lose as much.
    assert max(errors.values()) < max(most(DTYPE), 2**10 * torch.finfo(torch.float32).eps), errors


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="bfloat16 is too coarse for it")
def test_a_state_of_one_number():
    """All keys are then parallel, so d_initial is what is left of terms that cancel, one for each token."""
    check(recurrence.problem(starts_at(9, [], [3]), (1, 1, 1, 1), DTYPE))


def test_beta_may_be_0_or_1():
    arguments = recurrence.problem(starts_at(40, []), SMALL, DTYPE)
    arguments[5].round_()
    check(arguments)


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.quick("torch.bfloat16-delta")
def test_rounding(erases, dtype):
    check(recurrence.problem(starts_at(100, []), (1, 1, 32, 32), dtype, erases))


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0.02, 0.5, 1.0])
def test_rounding_does_not_add_up_over_a_long_run_of_one_token(beta):
    starts, initial, k, v, log_decay, betas, q, *_ = recurrence.problem(
        starts_at(2048, []), SMALL, torch.bfloat16, rate=0
    )
    inputs = initial, *(x[:, :1].expand(x.shape) for x in (k, v, log_decay, betas.fill_(beta), q))
    final, y = triton_kernels.forward(starts, *inputs)
    wanted = recurrence.forward(starts, *(x.double() for x in inputs))
    errors = recurrence.errors({"final": final, "y": y[:, -64:]}, {"final": wanted[0], "y": wanted[1][:, -64:]})
    assert max(errors.values()) < most(torch.bfloat16), errors


@each_kind
@pytest.mark.quick("delta")
def test_another_document_changes_no_bit(erases):
    one, other = (recurrence.problem(starts_at(50, [21]), SMALL, DTYPE, erases) for _ in range(2))
    other[7] = one[7]
    for x, y in zip(one[2:], other[2:], strict=True):
        if x is not None and x is not one[7]:
            y[:, 21:] = x[:, 21:]
    one, other = (recurrence.results(triton_kernels, arguments) for arguments in (one, other))
    assert torch.equal(one.pop("final"), other["final"])
    assert all(torch.equal(x[:, 21:], other[name][:, 21:]) for name, x in one.items() if name != "d_initial")


@each_kind
@pytest.mark.parametrize("layout", ["slice", "transposed"])
@pytest.mark.quick("slice-ssd")
def test_any_strides(erases, layout):
    def changed(x):
        if layout == "transposed":
            return x.transpose(1, -1).contiguous().transpose(1, -1)
        return torch.nn.functional.pad(x.flatten(2), (3, 4), value=torch.nan)[..., 3:-4].unflatten(2, x.shape[2:])

    starts, *rest = recurrence.problem(starts_at(9, [], [4]), (1, 2, 8, 8), DTYPE, erases)
    check([starts, *(x if x is None or x.dim() < 4 else changed(x) for x in rest)])


@pytest.mark.slow
@each_kind
def test_tokens_more_than_2_to_the_31_apart(erases):
    arguments = recurrence.problem(starts_at(131, []), SMALL, torch.bfloat16, erases)
    memory = torch.empty(
        1, 131, 1, 1 << 24, dtype=torch.bfloat16, device=DEVICE
    )  # a CPU maps only the pages that are used
    for n, at in enumerate((2, 3, 6, 8)):
        arguments[at] = memory[..., 16 * n : 16 * n + 16].copy_(arguments[at])
    check(arguments)


PUBLISHED = {
    "Qwen3.5-9B": (True, (16, 32, 128, 128)),
    "Qwen3.5-27B": (True, (16, 48, 128, 128)),
    "DeltaNet's longest keys": (True, (2, 2, 256, 256)),
    "Mamba-2 1.3B": (False, (1, 64, 128, 64)),
    "Nemotron-H": (False, (8, 64, 128, 64)),
    "Nemotron-H with a state of 256": (False, (8, 32, 256, 64)),
}


@needs_gpu
@pytest.mark.parametrize("reads", [True, False])
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_shapes(name, reads):
    erases, sizes = PUBLISHED[name]
    check(recurrence.problem(starts_at(333, [70]), sizes, DTYPE, erases, reads, rate=0.01))


@needs_gpu
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_full_gpu_gives_the_same_bits_each_time(name):
    """A race in a kernel may show only when programs compete. The last document must also be as it is alone."""
    erases, sizes = PUBLISHED[name]
    arguments = recurrence.problem(starts_at(8192 + 333, [8192]), sizes, DTYPE, erases)
    first = recurrence.results(triton_kernels, arguments)
    for _ in range(5):
        assert all(torch.equal(x, first[name]) for name, x in recurrence.results(triton_kernels, arguments).items())
    _check_the_end(arguments, first, 333)


@needs_gpu
@pytest.mark.slow
def test_more_than_2_to_the_31_numbers_of_state():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB")
    arguments = recurrence.problem(starts_at((1 << 18) + 100, [1 << 18]), (16, 32, 128, 128), DTYPE)
    _check_the_end(arguments, recurrence.results(triton_kernels, arguments), 100)


def _check_the_end(arguments, results, tokens):
    def end(x):
        return x[:, -tokens:] if x is not None and x.shape[1] == arguments[0].shape[1] else x

    alone = recurrence.results(triton_kernels, [end(x) for x in arguments])
    assert all(torch.equal(end(results[name]), x) for name, x in alone.items() if name != "d_initial")


@pytest.mark.parametrize("capability", [90, 80])
@pytest.mark.parametrize("shape", ["Qwen3.5-9B", "DeltaNet's longest keys", "Nemotron-H with a state of 256"])
@pytest.mark.slow
def test_they_compile_and_fit_shared_memory(shape, capability):
    script, (erases, sizes) = Path(__file__).parents[2] / "benchmarks" / "mixer_tiles.py", PUBLISHED[shape]
    flags = "--in-use", "--resources", capability, "--mixer", "GatedDeltaNet" if erases else "Mamba2", "--sizes", *sizes
    env = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, script, *map(str, flags)], env=env, check=True, timeout=500)
