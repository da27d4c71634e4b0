import dataclasses
import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from torch._higher_order_ops.out_dtype import out_dtype
from torch.func import grad, jacrev, jvp, vmap
from torch.testing import assert_close

import layers
import parallel
import zoo
from layers._core.torch.tracing import TensorSpec, collecting_rarely
from parallel._jit.backend import executable
from parallel._jit.ir import calls, graphs
from parallel._jit.passes.products import decompose_thin_products

jit = functools.partial(parallel.jit, compile="trace")
GLOBAL_WEIGHT = torch.ones(3)


def test_one_compilation_for_each_shape_stride_dtype_and_static_value():
    f = jit(lambda x, scale: x.reshape(-1) * scale)
    x = torch.randn(3, 3)
    calls = [(x, 2), (x + 1, 2), (x[:2], 2), (x.T, 2), (x.double(), 2), (x, 3), (x, 2.0), (x, 2)]
    counts = []
    for x, scale in calls:
        assert_close(f(x, scale), x.reshape(-1) * scale)
        counts.append(f.compiles)
    assert counts == [1, 1, 2, 3, 4, 5, 6, 6]


def test_the_stride_of_a_dimension_of_one_compiles_nothing():
    f = jit(torch.sin)
    f(torch.randn(1, 4)), f(torch.randn(1, 8)[:, :4])
    assert f.compiles == 1


def test_key_order_and_aliasing_compile_nothing():
    f = jit(lambda d, y: d["a"] - 2 * d["b"] + 4 * y)
    a, b = torch.randn(2, 3)
    assert_close(f({"a": a, "b": a}, a), 3 * a)
    assert_close(f({"b": b, "a": a}, b), a + 2 * b)
    assert f.compiles == 1


def test_any_pytree_in_and_out():
    @dataclasses.dataclass
    class Pair:
        x: torch.Tensor
        name: str

    f = jit(
        lambda pair, *, extra=None: {"pair": Pair(pair.x + torch.tensor([1.0, 2.0]), pair.name * 2), "n": (3, extra)}
    )
    out = f(Pair(torch.zeros(2), "a"))
    assert out["pair"].x.tolist() == [1, 2] and out["pair"].name == "aa" and out["n"] == (3, None)


def test_closed_over_tensors_are_inputs(monkeypatch):
    bias = torch.zeros(3)
    f = jit(lambda x: x * GLOBAL_WEIGHT + bias)
    assert f(torch.ones(3)).tolist() == [1] * 3
    bias = torch.full((3,), 10.0)
    monkeypatch.setitem(globals(), "GLOBAL_WEIGHT", torch.full((3,), 2.0))
    assert f(torch.ones(3)).tolist() == [12] * 3
    assert f.compiles == 1


def test_a_closed_over_mask_compiles_once():
    mask, q = None, torch.randn(4, 1, 2)
    f = jit(lambda q: layers.attention(q, q, q, mask))
    for segments in ([0, 0, 1, 1], [0, 1, 1, 1]):
        mask = layers.causal() & layers.documents(torch.tensor(segments))
        assert_close([f(q), f(q)], [layers.attention(q, q, q, mask)] * 2)
    assert f.compiles == 1


def test_a_traced_backward_pass_stays_in_the_calling_thread():
    """In a GPU's own thread it would not find the trace, and blocks would unroll."""
    assert not jit(lambda: torch.full((), torch._C._is_multithreading_enabled()))()


def test_a_closed_over_number_is_static_but_a_counter_is_not():
    scale, traces = 2, []

    def scaled(x):
        traces.append(None)
        return x * scale

    f = jit(scaled)
    assert [f(torch.ones(())).item() for _ in range(3)] == [2] * 3
    scale = 5
    assert f(torch.ones(())).item() == 5
    assert len(traces) == 2


def test_a_method_can_be_jitted():
    class Scaler:
        def __init__(self, weight):
            self.weight = torch.tensor(weight)

        @jit
        def scaled(self, x):
            return x * self.weight

    assert [Scaler(w).scaled(torch.ones(())).item() for w in (2.0, 3.0)] == [2, 3]
    assert Scaler.scaled.compiles == 1


def test_a_hidden_tensor_is_refused():
    class Holder:
        weight = torch.ones(3)

    with pytest.raises(RuntimeError, match=r"(?s)neither an argument.*Holder.weight.*Pass it as an argument"):
        jit(lambda x: x * Holder.weight)(torch.ones(3))


@pytest.mark.parametrize("f", [lambda x: x if x.sum() > 0 else -x, lambda x: x * x.max().item(), lambda x: x[x > 0]])
def test_needing_a_value_names_the_line_and_the_remedy(f):
    with pytest.raises(RuntimeError, match=r"(?s)test_jit.py:\d+.*torch.where"):
        jit(f)(torch.ones(3))


def test_in_place_work_is_fine_but_not_on_an_argument():
    def f(x):
        y = torch.zeros(2, 3)
        y[0] += x
        return y.mul_(2)

    assert_close(jit(f)(torch.ones(3)), f(torch.ones(3)))
    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="changed one of its arguments in place"):
        jit(lambda x: x.add_(1))(x)
    assert x.tolist() == [1] * 3


def test_it_inlines_under_transforms_and_autograd():
    f, x = jit(lambda x: x.sin().sum()), torch.randn(3)
    assert_close(grad(f)(x), x.cos())
    assert_close(vmap(f)(x), x.sin())
    assert_close(jvp(f, (x,), (x,))[1], (x.cos() * x).sum())
    assert_close(jit(lambda x: f(x) * 2)(x), 2 * x.sin().sum())
    assert_close(torch.compile(f, fullgraph=True, backend="aot_eager")(x), x.sin().sum())
    f(x.requires_grad_()).backward()
    assert_close(x.grad, x.detach().cos())
    assert f.compiles == 0


def test_autocast_is_part_of_the_signature():
    f, x = jit(lambda x: x @ x), torch.randn(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        assert f(x).dtype == torch.bfloat16
    assert f(x).dtype == torch.float32


@pytest.mark.parametrize("compile", ["trace", True])
def test_donation_overwrites_in_place_and_reads_the_old_values(compile):
    def swap(state, x):
        return {"a": state["b"], "b": state["a"] + x}, state["a"][:2]

    state = {"a": torch.tensor([1.0, 2.0, 3.0]), "b": torch.zeros(3)}
    new, old = parallel.jit(swap, donate=0, compile=compile)(state, torch.ones(3))
    assert new["a"].tolist() == [0, 0, 0] and new["b"].tolist() == [2, 3, 4] and old.tolist() == [1, 2]
    assert [x.data_ptr() for x in new.values()] == [x.data_ptr() for x in state.values()]


def test_donating_shared_memory_is_refused():
    f, x = jit(lambda a, b: a + b.flip(0), donate=0), torch.arange(6.0)
    with pytest.raises(ValueError, match="shares its memory"):
        f(x[:3], x[2:5])
    assert f(x[:3], x[3:]).tolist() == [5, 5, 5]
    with pytest.warns(UserWarning, match="not reused"):
        jit(torch.sum, donate=0)(x)


@pytest.fixture
def traces(monkeypatch):
    """How many graphs were traced."""
    seen, trace = [], calls.trace
    monkeypatch.setattr(calls, "trace", lambda *args: seen.append(None) or trace(*args))
    return seen


def stack(weights, x, policy):
    context = layers.Context.create(torch.zeros(len(x), dtype=torch.long), remat=policy)
    for i, w in enumerate(weights):
        activation = (torch.tanh, torch.sin)[i % 2]
        x = context.block(lambda x, w=w, activation=activation: x + activation(x @ w), x)
    return x.square().sum()


TRANSFORMS = {
    "call": lambda f: f,
    "grad": lambda f: grad(f, (0, 1)),
    "vmap(grad)": lambda f: lambda ws, x: vmap(grad(f), (None, 0))(ws, torch.stack([x, 2 * x])),
    "grad(vmap)": lambda f: grad(lambda ws, x: vmap(f, (None, 2))(ws, torch.stack([x, 2 * x], 2)).sum()),
    "vmap(grad(vmap))": lambda f: (
        lambda ws, x: vmap(TRANSFORMS["grad(vmap)"](f), (None, 1))(ws, torch.stack([x] * 3, 1))
    ),
    "jacrev": lambda f: jacrev(lambda ws, x: f(ws, x) * torch.arange(2)),
    "jvp(grad)": lambda f: lambda ws, x: jvp(lambda x: grad(f)(ws, x), (x,), (x,)),
    "grad(grad)": lambda f: grad(lambda ws, x: grad(f, 1)(ws, x).sin().sum()),
}


@pytest.mark.parametrize("policy", ["none", "full"])
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.quick("*-none", "grad-full", "vmap(grad)-full", "jvp(grad)-full")
def test_regions_give_the_plain_numbers_and_trace_once_a_kind(name, policy, traces):
    weights, x = list(torch.randn(6, 4, 4, dtype=torch.float64) / 3), torch.randn(5, 4, dtype=torch.float64)
    counts = []
    for depth in (4, 6):
        expected = TRANSFORMS[name](functools.partial(stack, policy="none"))(weights[:depth], x)
        assert_close(jit(TRANSFORMS[name](functools.partial(stack, policy=policy)))(weights[:depth], x), expected)
        counts.append(len(traces))
        traces.clear()
    assert counts[0] == counts[1]


def test_regions_that_return_their_inputs_or_nothing_differentiable():
    def f(x):
        same, view, twice, number, constant = layers.remat(lambda x: (x, x.T, x * 2, x.argmax(), torch.ones(2)))(x)
        return (same * view * twice).sum() * number + constant.sum()

    x = torch.randn(3, 3)
    assert_close(jit(grad(f))(x), grad(f)(x))


def test_a_region_tells_apart_what_it_closes_over():
    def f(x):
        options = {}
        for options["scale"] in (2, 3):
            x = layers.remat(lambda x: x * options["scale"])(x)
        return x

    assert jit(f)(torch.ones(())).item() == 6


def test_a_repeated_operation_is_told_from_a_similar_one():
    def f(x, n):
        constant = torch.tensor(2)
        again = [(x + 1, n + 1, n + 1.0, n + True, x.T + 1, x + constant, int(constant + 1), x.detach()) for _ in "ab"]
        y = x.sin()
        x.sin().detach().add_(1), y.detach().mul_(2)
        return again, y

    inputs = torch.randn(2, 3), torch.arange(3)
    assert_close(jit(f)(*inputs), f(*inputs), check_stride=True)


def test_a_higher_order_operator_is_traced():
    def f(x):
        return out_dtype(torch.ops.aten.mm.default, torch.int32, x, x.T)

    x = torch.randint(100, (4, 4), dtype=torch.int8)
    assert_close(jit(f)(x), x.int() @ x.int().T)


def test_overlapping_traces_leave_the_collector_as_it_was():
    before, first, second = gc.get_threshold(), collecting_rarely(), collecting_rarely()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert gc.get_threshold() == before


def test_work_repeated_for_each_weight_compiles_once(monkeypatch):
    compiled = []
    monkeypatch.setattr(executable, "inductor", lambda graph, *_: compiled.append(None) or graph.forward)
    monkeypatch.setattr(executable, "_COMPILED", {})

    def clipped_step(weights, count):
        norm = torch.stack([(w * w).sum() for w in weights]).sum().sqrt()
        return [w - w.sin() * count / norm for w in weights], count + 1

    def run(n):
        weights = [torch.randn(3 + i % 2) for i in range(n)]
        expected = clipped_step(weights, torch.ones(()))
        assert_close(parallel.jit(clipped_step, donate=(0, 1))(weights, torch.ones(())), expected)
        return len(compiled)

    assert run(60) == run(120) == 2


def test_without_a_compiler_the_error_names_the_way_out(monkeypatch):
    monkeypatch.setattr(executable, "has_cpp_compiler", lambda: False)
    executable.check_compiler.cache_clear()
    with pytest.raises(RuntimeError, match=r"C\+\+ compiler.*--no-compile"):
        parallel.jit(lambda x: x.sin().cos() + 17)(torch.ones(3))


def block(f, *args):
    return layers.Context.create(torch.zeros(1, dtype=torch.long)).block(f, *args)


def test_reasons_name_what_changed():
    scale, table = 2, {"w": torch.ones(2)}
    f = jit(lambda batch, mode="a": batch["x"].sum() * scale + table["w"].sum())
    x = torch.ones(2, 3)
    f({"x": x}), f({"x": x + 1}), f({"x": x[:1]}), f({"x": x.double()}), f({"x": x.T.contiguous().T})
    f({"x": x, "y": None}), f({"x": x}, "b"), f({"x": x}, "c")
    scale = 3
    f({"x": x}, "c")
    table["w"] = torch.ones(4)
    f({"x": x}, "c")
    with torch.autocast("cpu"):
        f({"x": x}, "c")
    assert f.reasons == (
        "first call",
        "batch['x']: shape [2, 3] -> [1, 3]",
        "batch['x']: dtype float32 -> float64",
        "batch['x']: strides [3, 1] -> [1, 2]",
        "batch['y'] is new",
        "mode is new",
        "mode: 'b' -> 'c'",
        "scale (captured by <lambda>): 2 -> 3",
        "table (captured by <lambda>)['w']: shape [2] -> [4]",
        "autocast: off -> (('cpu', torch.bfloat16),)",
    )


def test_reasons_show_masks_meshes_and_models():
    f = jit(lambda x, option: x + 1)
    model, window = zoo.Model(zoo.preset("tiny")), layers.sliding_window
    for option in window(2), window(3), window(3) & layers.documents(torch.zeros(4, dtype=torch.long)):
        f(torch.ones(1), option)
    assert f.reasons[1:] == (
        "option: sliding_window(2) -> sliding_window(3)",
        "option: sliding_window(3) -> sliding_window(3) & documents(<[4]>)",
    )
    f(torch.ones(1), parallel.Mesh.simulated(seq=2)), f(torch.ones(1), parallel.Mesh.simulated(seq=4))
    assert f.reasons[-1] == "option: Mesh.simulated(seq=2) -> Mesh.simulated(seq=4)"
    f(torch.ones(1), model), f(torch.ones(1), model.with_options(remat="full"))
    assert f.reasons[-1].endswith("parameters, remat='full')")


def branch(x):
    return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    "f",
    [
        torch.func.vmap(branch),
        parallel.shard_map(branch, parallel.Mesh.simulated(a=2), parallel.P("a"), parallel.P("a")),
        torch.func.vmap(lambda x: x * x.sum().item()),
        torch.func.vmap(lambda x: x[x > 0]),
    ],
)
def test_needing_a_value_under_vmap_names_the_line_too(f):
    with pytest.raises(RuntimeError, match=r"(?s)test_jit.py:\d+:\n.* x.*Use torch.where"):
        jit(f)(torch.ones(2, 3))


def test_without_compiling_it_only_calls():
    f = parallel.jit(branch, compile=False)
    assert f(-torch.ones(())) == 1 and f.compiles == 0
    with pytest.raises(ValueError, match="donate needs"):
        parallel.jit(branch, donate=0, compile=False)
    with pytest.raises(ValueError, match='True, False or "trace"'):
        parallel.jit(branch, compile="eager")


def test_a_train_step_says_why_it_compiled_again():
    def loss(model, params, batch, *, mesh, seed):
        return (params["weight"] * batch["x"]).sum(), 1, {}

    optimizer = zoo.optim.sgd(0.1)
    step = zoo.train_step(torch.nn.Identity(), optimizer, loss=loss, compile="trace")
    for n, dtype in ((2, torch.float32), (3, torch.float32), (3, torch.float64)):
        step(zoo.TrainState.create({"weight": torch.ones((), dtype=dtype)}, optimizer), {"x": torch.ones(n)})
    assert step._step.reasons[1:] == (
        "batch['x']: shape [2] -> [3]",
        "state.params['weight']: dtype float32 -> float64",
    )


def test_it_keeps_no_input_alive():
    f, x = jit(lambda d: d["x"] * 2), torch.ones(3)
    alive = weakref.ref(x)
    f({"x": x})
    del x
    gc.collect()
    assert alive() is None


def test_each_call_gets_lists_and_dicts_of_its_own():
    f = jit(lambda x: (x, {"log": []}))
    f(torch.ones(1))[1]["log"].append(1)
    assert f(torch.ones(1))[1] == {"log": []}

    def twice(x):
        g = layers.remat(lambda x: (x * 2, []))
        g(x)[1].append(1)
        return g(x)[1]

    assert jit(twice)(torch.ones(1)) == []


def test_a_block_has_its_gradient_in_inference_mode():
    x = torch.randn(3)
    with torch.inference_mode():
        assert_close(jit(grad(lambda x: block(torch.sin, x).sum()))(x), x.cos())


def test_a_tangent_at_a_slice_can_be_traced_twice():
    x = torch.randn(3, 4)
    for _ in range(2):
        found = jit(lambda x: jvp(lambda row: row[1:].sin(), (x[1],), (x[2],))[1])(x)
        assert_close(found, x[1, 1:].cos() * x[2, 1:])


def test_a_block_has_its_gradient_for_no_rows():
    def loss(w, x):
        context = layers.Context.create(torch.zeros(1, dtype=torch.long), remat="none")
        return context.block(lambda x, w: (x @ w).tanh(), x, w).sum()

    assert_close(jit(grad(loss))(torch.ones(4, 4), torch.ones(0, 4)), torch.zeros(4, 4))


def test_a_blocks_result_may_be_changed_in_place():
    def f(w):
        y, z = block(lambda w: (y := w @ w, (y + 1).sin()), w)
        return (y.mul_(2) + z).sum()

    w = torch.randn(2, 2)
    assert_close(jit(grad(f))(w), grad(f)(w))


@pytest.mark.parametrize("call", [block, lambda f, x: layers.remat(f)(x)])
def test_an_unused_result_with_an_infinite_derivative_does_no_harm(call):
    f, x = grad(lambda x: call(lambda x: (x * 2, x.sqrt()), x)[0]), torch.zeros(())
    assert jit(f)(x) == f(x) == 2


@pytest.mark.parametrize(("randomness", "distinct"), [("different", 3), ("same", 1)])
def test_a_block_draws_as_the_enclosing_vmap_says(randomness, distinct):
    f = vmap(lambda x: x + block(lambda: torch.rand(())), randomness=randomness)
    assert len(jit(f)(torch.zeros(3)).unique()) == distinct


def test_grad_mode_and_the_default_device_are_part_of_the_signature():
    f = jit(lambda: torch.full((), torch.is_grad_enabled()))
    with torch.no_grad():
        assert not f()
    assert f()
    with torch.device("meta"):
        assert f().is_meta


def test_a_closed_over_module_is_followed_into_eval_mode():
    dropout, x = torch.nn.Dropout(1.0), torch.ones(3)
    f = jit(lambda x: dropout(x))
    assert f(x).sum() == 0
    dropout.eval()
    assert f(x).sum() == 3


@pytest.mark.parametrize("size", [3, 20_000])
def test_an_array_argument_is_static_by_value(size):
    f, array = jit(lambda a: torch.from_numpy(a) * 1), np.ones(size)
    f(array)
    array[:] = 2
    assert f(array)[0] == 2 and f(np.ones(size))[0] == 1


def test_a_lazy_conjugate_is_seen():
    f, z = jit(lambda z: z.imag * 2), torch.tensor(1 + 2j)
    assert (f(z), f(z.conj())) == (4, -4)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: torch.distributions.Normal(x, x, validate_args=False), "inside a Normal"),
        (lambda x: (x * i for i in range(2)), "inside a generator"),
        (lambda x: torch.randn(2, generator=torch.Generator()), "cannot draw from a torch.Generator"),
        (lambda x: (torch.manual_seed(1), torch.randn(2))[1], "Seed it before the call"),
        (lambda x: x.numpy(), "has no value yet"),
        (lambda x: f"{x:.2f}", "has no value yet"),
        (lambda x: block(torch.relu_, x + 1), "or a block"),
    ],
)
def test_what_a_graph_cannot_do_is_refused(f, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        jit(f)(torch.ones(()))


def test_a_sparse_tensor_is_refused():
    with pytest.raises(TypeError, match="to_dense"):
        jit(torch.sin)(torch.eye(2).to_sparse())


def test_thin_products_become_sums_with_the_same_values():
    w, bias, x = torch.randn(300, 256), torch.randn(300), torch.randn(3, 256)

    def f(x, w, bias):
        return torch.nn.functional.linear(x, w, bias), x[:1].bfloat16() @ w.bfloat16().T, x.repeat(3, 1) @ w.T

    graph = calls.traced(f, [TensorSpec.of(each) for each in (x, w, bias)])
    decompose_thin_products(graph)
    assert sum("mm" in str(node.target) for node in graph.nodes) == 1  # the one of nine rows
    expected = x.double() @ w.double().T
    biased, half, many = graphs.as_module(graph)(x, w, bias)
    assert_close((biased, many), ((expected + bias).float(), expected.float().repeat(3, 1)), rtol=0, atol=1e-4)
    assert_close(half, (x[:1].bfloat16().double() @ w.bfloat16().double().T).bfloat16())
