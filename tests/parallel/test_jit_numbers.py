"""Programs for which torch's compiler or its fake tensors, left to themselves, give another result than eager code."""

import functools
import subprocess

import pytest
import torch
from torch.testing import assert_close

import layers
import parallel
import zoo

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAN, INF = float("nan"), float("inf")
NEAR_A_TIE = 1 + 2**-8 + 2**-13  # bfloat16 rounds it up, but down if float16 has rounded it first


def tangent(f, x):
    return torch.func.jvp(f, (x,), (x.cos(),))[1]


def softmax_with_alpha(x, w):
    scaled = x * 0.5
    return torch.sub(scaled, scaled.amax(1, keepdim=True), alpha=3)


def written_cumsum(x, w):
    steps = torch.full_like(x, 0.25).cumsum(0)
    steps.diagonal(2).add_(-1)
    return steps * x


def written_through_a_view(x):
    y = x.cos()
    y.mT.mul_(x)
    return y


def small_offset(x, w):
    """On Hopper the assembler dropped the 1 from this kernel's index."""
    y = (x.flatten()[:3, None, None] + w[:3, 1:]) * w.flatten()[:3, None, None]
    return y, y.sin().sum()


# Each takes two matrices [4, 4].
CASES = {
    "add's alpha, on a product": lambda x, w: torch.add(x, x @ w, alpha=0.5),
    "add's alpha, beside a product": lambda x, w: torch.add(x @ w, x, alpha=0.5),
    "add's alpha, on integers": lambda x, w: torch.add(x @ w, (x * 9).long(), alpha=0.5),
    "lerp from a product": lambda x, w: torch.lerp(x @ w, x, 0.25),
    "sub's alpha, in what looks like a softmax": softmax_with_alpha,
    "cumsum's dtype": lambda x, w: torch.full_like(x, 1.5).cumsum(0, dtype=torch.int32) * x,
    "a cumsum of a constant, written to": written_cumsum,
    "an offset in a small reduction": small_offset,
    "a view of a repeated tensor": lambda x, w: torch.cat([x.T[..., None].sin()] * 2, -1).view(32) * 2,
    "a number copied into bfloat16": lambda x, w: torch.ops.aten.copy(x.bfloat16(), 2).float() * w,
    "the gradient of a write to a view with gaps": lambda x, w: torch.func.grad(
        lambda x: torch.vmap(layers.remat(written_through_a_view), 2)(x).sin().sum()
    )(torch.stack([x, w], 2)),
    "addmm's beta of zero": lambda x, w: torch.addmm(x[:1] * NAN, x[:1], w, beta=0, alpha=2),
    "infinity times zero": lambda x, w: (x * INF) * 0 + w,
    "rounding to bfloat16": lambda x, w: (x - x.bfloat16().float()) * 1000,
    "rounding to float16, through a view": lambda x, w: (x.T - x.half().T) * 1000,
    "rounding from float16 to bfloat16": lambda x, w: (x.sign() * NEAR_A_TIE).half().clone().bfloat16().half().float(),
    "rounding to bfloat16, through a clone": lambda x, w: (x - x.bfloat16().clone().float()) * 1000,
    "rounding by a copy": lambda x, w: (x - torch.empty_like(x, dtype=torch.bfloat16).copy_(x)) * 1000,
    "an overflow in float16": lambda x, w: (x * 1e5).half().isinf(),
    "a scalar's dimension": lambda x, w: x.sum().flip(0) * w + x.new_full((), 2).cumsum(0),
    "a gradient of a tangent through a view": lambda x, w: torch.func.grad(
        lambda x: tangent(lambda y: (y @ w).view(16) * 0.3, x).sum()
    )(x),
    "a tangent beside infinity": lambda x, w: tangent(lambda y: (y.masked_fill(w > 0, -INF) * 0.3).exp(), x),
}


@functools.cache
def results(compile):
    """One compilation serves all the cases. Each has its own inputs, or they would share their products."""
    generator = torch.Generator().manual_seed(0)
    inputs = {name: [torch.randn(4, 4, generator=generator).to(DEVICE) for _ in range(2)] for name in CASES}
    return inputs, parallel.jit(lambda all: {name: CASES[name](*all[name]) for name in all}, compile=compile)(inputs)


@pytest.mark.parametrize("compile", ["trace", True])
@pytest.mark.parametrize("name", CASES)
def test_gives_what_eager_code_gives(name, compile):
    inputs, got = results(compile)
    assert_close(got[name], CASES[name](*inputs[name]), equal_nan=True)


@pytest.mark.parametrize("compile", ["trace", True])
def test_results_that_are_donated_inputs_keep_the_old_values(compile):
    def shift(a, b, c, d, e, f, g, h):
        return a + 1, a, b * torch.ones_like(b), (c.T + torch.zeros_like(c)).T, torch.cat([d]), g, f, e.T

    inputs = [torch.randn(3, 3, device=DEVICE) for _ in range(8)]
    expected = [x.clone() for x in shift(*inputs)]
    assert_close(parallel.jit(shift, donate=range(8), compile=compile)(*inputs), expected, rtol=0, atol=0)


def test_a_changed_copy_of_a_donated_input_is_not_made_in_its_memory():
    def f(a, b, c):
        changed = torch.nn.functional.pad(a, (0, 0))
        changed.diagonal(1).add_(1)
        return c * 2, c * 3, changed, b.index_put((c.argmax(0)[:1],), c[0])

    inputs = [torch.randn(3, 3, device=DEVICE) for _ in range(3)]
    expected = f(*inputs)
    assert_close(parallel.jit(f, donate=(0, 1))(*inputs), expected)


def test_a_scatter_leaves_a_concatenation_of_the_same_tensor_alone():
    def f(a, b):
        at, results = torch.arange(4, device=DEVICE) // 3, []
        for i, scatter in enumerate(
            (lambda x: x.index_add(-1, at, x * 2), lambda x: x.index_put((at[2:],), x[2:] * 5))
        ):
            part, other = (a + i) @ b, (b + i) @ a
            whole = scatter(torch.cat([other, a @ a.T], -1)[:, :4])
            results += [torch.cat([b, part], -1), scatter(part), whole, other @ whole]
        return results

    inputs = torch.randint(-3, 4, (2, 4, 4), device=DEVICE).float().unbind()
    assert_close(parallel.jit(f)(*inputs), f(*inputs))


def test_a_loop_that_is_reshaped_for_fusing_still_waits_for_a_scatter():
    def f(x, y, z):
        added = x.index_add(1, torch.arange(17, device=DEVICE) // 3, x * y)
        return z - y * 2, added * z

    inputs = *torch.randn(2, 1, 17, device=DEVICE).expand(2, 3, 17), torch.randn(3, 17, device=DEVICE)
    assert_close(parallel.jit(f)(*inputs), f(*inputs))


def test_attention_written_by_hand_may_have_any_scale():
    def f(q, k, v):
        return [((q @ k.mT * scale).softmax(-1) @ v).float() for scale, q in zip((-1, -0.3, 0.0), q, strict=True)]

    q, k, v = (torch.randn(*more, 2, 3, 5, 8, device=DEVICE).bfloat16() for more in ([3], [], []))
    assert_close(parallel.jit(f)(list(q.clone()), k, v), f(q.float(), k.float(), v.float()), rtol=0, atol=0.06)


@pytest.mark.slow
def test_a_search_in_a_table_that_is_a_view():
    def f(table, x):
        rows = (table[x[:1] % 2] * 2).reshape(2, -1)
        return (
            torch.searchsorted(rows, x.repeat(2, 1)),
            torch.bucketize(x, table[1]),
            torch.searchsorted(table[0, 5:], x),
        )

    table, x = torch.arange(24, device=DEVICE).view(2, 12), torch.arange(40, device=DEVICE)
    assert_close(parallel.jit(f)(table, x), f(table, x))


PACKED_ADDITION = """.version 8.0
.target sm_90a
.address_size 64
.visible .entry add(.param .u64 out) {
    .reg .b32 %r<3>;
    .reg .b64 %rd<1>;
    ld.param.b64 %rd0, [out];
    mov.u32 %r0, %tid.x;
    mov.b32 %r1, 65537;
    add.s16x2 \t%r2, %r0, %r1;
    st.global.b32 [%rd0], %r2;
    ret;
}"""


def test_the_assembler_is_given_no_packed_addition(tmp_path):
    triton = pytest.importorskip("triton")
    from layers._core.torch import ptxas

    backend = ptxas.CUDABackend(triton.backends.compiler.GPUTarget("cuda", 90, 32))

    def listing(assemble):
        (tmp_path / "add.cubin").write_bytes(assemble(backend, PACKED_ADDITION, {}, backend.parse_options({}), 90))
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, tmp_path / "add.cubin"], text=True)

    assert "16x2" in listing(ptxas._assemble) and "16x2" not in listing(ptxas.CUDABackend.make_cubin)


def test_a_result_that_equals_an_input_has_its_own_memory():
    def copies(x):
        y = x.sin()
        return x * torch.ones_like(x), y, y + torch.zeros_like(y)

    x = torch.randn(3, 3, device=DEVICE)
    assert len({y.data_ptr() for y in (x, *parallel.jit(copies)(x))}) == 4


@pytest.mark.parametrize(
    "widen", [lambda x: torch.cat([x, x], -1), lambda x: torch.constant_pad_nd(x, (0, 1))], ids=["cat", "pad"]
)
def test_a_contiguous_argument_that_passes_for_channels_last(widen):
    def f(x):
        return widen(x).flatten(1) * 0.25

    x = torch.randn(2, 1, 1, 6).permute(0, 3, 1, 2)
    assert torch.equal(parallel.jit(f, compile="trace")(x), f(x))


def test_a_view_of_a_result_whose_strides_the_trace_mistook():
    model = zoo.Model(zoo.preset("hybrid"))
    params, batch = model.init(), zoo.Batch.from_tokens(torch.arange(8)[None])
    sharded, mesh = model.with_options(layout="contiguous"), parallel.Mesh.simulated(seq=2)
    got = parallel.jit(lambda params: zoo.loss(sharded, params, batch, mesh=mesh), compile="trace")(params)
    assert_close(got, zoo.loss(model, params, batch))


RETURNS_ITS_ARGUMENT = {
    "remat": layers.remat(lambda y: y[1:]),
    "remat in remat": layers.remat(lambda y: layers.remat(lambda z: z)(y).T),
    "scan": lambda y: layers.scan(lambda carry, _: (carry, None), y, length=2)[0],
}


@pytest.mark.parametrize("region", RETURNS_ITS_ARGUMENT.values(), ids=RETURNS_ITS_ARGUMENT)
@pytest.mark.parametrize("written", [0, 1])
@pytest.mark.parametrize("read", [0, 1])
def test_a_write_through_a_regions_result_is_right_or_refused(region, written, read):
    def f(x):
        y = (x * 2).sin_()
        pair = y, region(y)
        pair[written].add_(1)
        return pair[read] * 3

    x, jitted = torch.randn(3, 3), parallel.jit(f, compile="trace")
    if written == read:
        assert_close(jitted(x), f(x))
    else:
        with pytest.raises(RuntimeError, match="returned its argument"):
            jitted(x)


def test_a_write_to_one_of_two_equal_results_is_refused():
    def f(x):
        a, b = layers.remat(lambda x: [x + 1] * 2)(x)
        return a.mul_(2), b

    with pytest.raises(RuntimeError, match="one tensor twice"):
        parallel.jit(f, compile="trace")(torch.ones(3))


def test_an_offset_into_an_argument_is_right_or_refused():
    def f(x):
        return x.as_strided((2, 2), (3, 1), x.storage_offset() + 1) * 2

    x, jitted = torch.randn(9), parallel.jit(f, compile="trace")
    assert_close(jitted(x[:8]), f(x[:8]))
    with pytest.raises(RuntimeError, match="storage_offset"):
        jitted(x[1:])
