"""Long prompts, many prompts, conversations and meshes, each against the forward pass without a cache."""

import random

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import layers
import parallel
import zoo
from tests.forked import Job
from tests.parallel.test_recurrent_sharded import Hybrid
from tests.zoo.small import Mixer, small_model
from tests.zoo.test_generate import Masked
from zoo._generation import passes, session
from zoo._models.latent_attention import Latent

LATENT = Latent(query_rank=None, rank=6, rotary_dim=2, value_dim=3)
LONGROPE = layers.Rope(scaling="longrope", factor=4.0, original_length=30, short_factor=(1, 1), long_factor=(3, 9))
SCALE = torch.ones(())


class Biased(Mixer):
    """A learned relative bias, a table for the keys' positions, and a window whose ring wraps round."""

    def __init__(self):
        super().__init__()
        self.relative, self.absolute = layers.weight(2, 6, std=1), layers.weight(70, std=1)

    def forward(self, tokens, context):
        def score_mod(score, b, h, i, j):
            return (score * self.absolute[j]).atan() + self.relative[h, (i - j).clamp(max=5)] * (i % 3)

        def mix(x, context):
            q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).unbind(-3)
            options = {"score_mod": score_mod, "softcap": 2.0, "alibi": True, "sinks": self.head.bias[:2]}
            near = context.attend(q, k[..., :1, :], v[..., :1, :], layers.sliding_window(4), **options)
            return x + (near + context.attend(q, k, v, score_mod=score_mod)).flatten(-2)

        return self.head(context.block(mix, mix(self.embed(tokens), context), context))


KINDS = {
    "plain": {},
    "windows": {"layers": 3, "windows": (3, None, 40), "attention_sinks": True},
    "latent": {"mixers": (LATENT,), "kv_heads": 4, "windows": (None, 5)},
    "longrope": {"rope": LONGROPE},
    "masked": Masked,
    "biased": Biased,
    "shift": Mixer,
    "recurrent": Hybrid,
}


def make(kind):
    if isinstance(KINDS[kind], dict):
        return small_model(**KINDS[kind])
    model = zoo.Model(KINDS[kind]())
    return model, model.init(dtype=torch.float64)


def prompts_of(*lengths):
    return [random.Random(n).choices(range(9), k=length) for n, length in enumerate(lengths)]


def checked(model, params, prompts, most, **options):
    """The rows, whose log-probabilities are those of the forward pass."""
    options = {"temperature": 2.0, "compile": False} | options
    rows, logprobs = zoo.generate(model, params, prompts, most, return_logprobs=True, **options)
    samples = options.get("samples", 1)
    assert len(rows) == len(prompts) * samples
    for number, (row, found) in enumerate(zip(rows, logprobs, strict=True)):
        start = len(prompt := prompts[number // samples])
        assert row[:start].tolist() == prompt
        if getattr(model._module, "ropes", [[None]])[0][0] is LONGROPE:
            logits = torch.stack([model(params, row[:n])[-1] for n in range(start, len(row))])
        else:
            logits = model(params, row[:-1])[start - 1 :]
        assert_close(found, logits.log_softmax(-1).gather(1, row[start:, None])[:, 0])
    return [row.tolist() for row in rows]


@pytest.fixture
def chunks(monkeypatch):
    """The shape of each chunk of prompts that is read."""
    shapes, forward = [], session.forward

    def watched(model, params, tokens, context, past):
        shapes.extend([tuple(tokens.shape)] * isinstance(context, session.ChunkContext | session.PackedContext))
        return forward(model, params, tokens, context, past)

    monkeypatch.setattr(session, "forward", watched)
    return shapes


@pytest.mark.parametrize("kind", KINDS)
def test_long_prompts_are_read_in_chunks_and_short_ones_together(kind, chunks, monkeypatch):
    monkeypatch.setattr(session, "_CHUNK", 16)
    monkeypatch.setattr("zoo._generation.context._EXPANDED", 7)
    checked(*make(kind), prompts_of(2, 49, 5, 1, 17, 8), 4)
    short = [(1, 16)] if isinstance(KINDS[kind], dict) else [(2, 8), (2, 2)]
    assert chunks == [(1, 16)] * 3 + [(1, 1), (1, 16), (1, 1), *short]


def test_a_module_may_hold_a_tensor_for_each_row(monkeypatch):
    class PerRow(Mixer):
        def forward(self, tokens, context):
            q, k, v = self.qkv(self.embed(tokens)).unflatten(-1, (3, 2, 4)).unbind(-3)
            return self.head(context.attend(q, k, v, layers.sliding_window(torch.tensor([2, 7, 4]))).flatten(-2))

    monkeypatch.setattr(session, "_CHUNK", 9)
    model, prompt = zoo.Model(PerRow()), torch.arange(8).expand(3, 8)
    params = model.init(dtype=torch.float64)
    rows, logprobs = zoo.generate(model, params, prompt, 3, return_logprobs=True, compile=False)
    assert_close(logprobs, model(params, rows)[:, 7:-1].log_softmax(-1).amax(-1))


@pytest.mark.parametrize("compile", [False, "trace", True])
@pytest.mark.quick("trace")
def test_a_score_mod_is_read_to_the_end_of_its_table_and_no_further(compile):
    model, params = make("biased")
    checked(model, params, prompts_of(62, 3), 9, compile=compile)
    with pytest.raises(ValueError, match="70 positions"):
        checked(model, params, prompts_of(62, 3), 10, compile=compile)


def test_a_score_mod_that_a_cache_cannot_serve_is_refused():
    class Modified(Mixer):
        def forward(self, tokens, context):
            q, k, v = self.qkv(x := self.embed(tokens)).unflatten(-1, (3, 2, 4)).unbind(-3)
            return self.head(context.attend(q, k, v, score_mod=self.make(x)).flatten(-2))

    def generate(make, *lengths):
        (module := Modified()).make = make
        checked(zoo.Model(module), layers.init(module, dtype=torch.float64), prompts_of(*lengths), 3)

    for make in (
        lambda x: lambda s, b, h, i, j: s + x[b, j, h],
        lambda x: lambda s, b, h, i, j: s * torch.arange(x.shape[1])[i - j],
        lambda x: lambda s, b, h, i, j: s / x.shape[1],
    ):
        with pytest.raises(ValueError, match="number of tokens at hand"):
            generate(make, 5)
    generate(by_row := lambda x: lambda s, b, h, i, j: s * (1 + b), 5)
    with pytest.raises(ValueError, match="reads the row's index"):
        generate(by_row, 3, 5)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("count", "shortest", "longest"), [(64, 260, 400), (1000, 8, 8192)])
def test_less_than_a_tenth_of_what_is_read_is_padding(device, count, shortest, longest):
    draw = random.Random(0).random
    lengths = {row: round(shortest * (longest / shortest) ** draw()) for row in range(count)}
    groups = list(passes.padded_groups(lengths, 8192, torch.device(device)))
    assert sorted(row for group in groups for row in group) == list(lengths)
    assert sum(lengths.values()) > 0.9 * sum(len(group) * max(map(lengths.get, group)) for group in groups)


def test_a_mask_that_reads_the_rows_index_is_refused_where_rows_move():
    class ByRow(Mixer):
        def forward(self, tokens, context):
            q, k, v = self.qkv(self.embed(tokens)).unflatten(-1, (3, 2, 4)).unbind(-3)
            return self.head(context.attend(q, k, v, layers.mask_from_fn(lambda b, h, i, j: j >= b)).flatten(-2))

    model, prompt = zoo.Model(ByRow()), torch.tensor(prompts_of(5, 5))
    params = model.init(dtype=torch.float64)
    rows, logprobs = zoo.generate(model, params, prompt, 3, return_logprobs=True, compile=False)
    assert_close(logprobs, model(params, rows)[:, 4:-1].log_softmax(-1).amax(-1))
    checked(model, params, prompts_of(5), 3, cache_bytes=1 << 20)
    for lengths, options in ((3, 5), {}), ((5,), {"samples": 2}), ((5, 5), {"cache_bytes": 1 << 20}):
        with pytest.raises(ValueError, match="reads the row's index"):
            checked(model, params, prompts_of(*lengths), 3, **options)


@pytest.mark.parametrize("kind", ["windows", "recurrent"])
def test_samples_share_one_reading(kind, chunks):
    rows = checked(*make(kind), prompts_of(7, 4), 6, samples=3, temperature=20.0)
    assert chunks == [(1, 11) if kind == "windows" else (2, 7)] and len(set(map(tuple, rows))) == 6


def test_a_tensor_gives_tensors_with_zeros_after_a_stop():
    (model, params), prompt = small_model(), torch.tensor(prompts_of(3, 3))
    options = {"samples": 2, "temperature": 2.0, "stop": range(6), "return_logprobs": True, "compile": False}
    rows, logprobs = zoo.generate(model, params, prompt, 9, **options)
    want = model(params, rows)[:, 2:-1].log_softmax(-1).gather(2, rows[:, 3:, None])[..., 0]
    stopped = torch.cat([torch.zeros(4, 1), rows[:, 3:-1] < 6], 1).bool()
    assert rows.shape == (4, 12) and stopped.any()
    assert_close(logprobs, want * ~stopped)


@pytest.mark.parametrize(("kind", "samples"), [("windows", 1), ("recurrent", 2), ("longrope", 6)])
def test_stopped_rows_make_room_within_the_stated_memory(kind, samples, monkeypatch):
    (model, params), cache, steps, choose = make(kind), zoo.Cache(), [], session.Session.choose
    monkeypatch.setattr(session.Session, "choose", lambda self: steps.append(1) or choose(self))
    limit = 5 * session.Session(model, params, False).pools.bytes_of_row(128) + 9
    prompts = prompts_of(*[1 + n * 7 % 29 for n in range(24 // samples)])
    rows = checked(model, params, prompts, 12, samples=samples, stop=[0, 1], cache=cache, cache_bytes=limit)
    new = [row[len(prompts[number // samples]) :] for number, row in enumerate(rows)]
    assert all(min(ids[:-1], default=2) > 1 and (ids[-1] < 2 or len(ids) == 12) for ids in new)
    assert limit - 10 < sum(pool.nbytes for pool in cache._session.pools._pools.values()) <= limit
    if samples == 1:  # fewer steps than in batches that wait for their slowest row
        assert len(steps) < sum(max(map(len, new[n : n + 5])) for n in range(0, 24, 5))


def test_a_new_prompt_is_not_penalised_for_its_rows_last():
    (model, params), prompts = small_model(), prompts_of(9, 3, 6, 2, 8)
    options = {"repetition_penalty": 3.0, "stop": [0, 1, 2], "compile": False}
    alone = [zoo.generate(model, params, [prompt], 9, **options)[0] for prompt in prompts]
    assert_close(zoo.generate(model, params, prompts, 9, cache_bytes=70_000, **options), alone)


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_reads_only_what_is_new(kind, chunks, monkeypatch):
    monkeypatch.setattr(session, "_SHORTEST_CACHE", 8)
    monkeypatch.setattr("zoo._generation.cache._REWRITTEN", 2)
    (model, params), cache = make(kind), zoo.Cache()

    def turn(prompt, **options):
        chunks.clear()
        return checked(model, params, [prompt], 5, cache=cache, **options)[0], sum(size for _, size in chunks)

    first, read = turn(*prompts_of(7))
    second, more = turn([*first, 1, 2, 3], stop=range(99))
    third, after_a_stop = turn([*second, 4, 5])
    fourth, rewritten = turn([*third[:17], (third[17] + 1) % 9, 6])
    assert (read, more, after_a_stop) == (7, 4, 2) and rewritten == (2 if kind in ("plain", "longrope") else 3)
    fifth, long = turn([*fourth, *range(9)])
    assert long == (33 if kind == "longrope" else 10)
    assert turn([*fifth, 1])[1] == 2 and turn([8, *fifth])[1] == 39
    next(iter(params.values())).mul_(2)
    assert turn([8, *fifth])[1] == 39
    params = {name: x * 0.9 for name, x in params.items()}
    assert turn([8, *fifth])[1] == 39


def test_a_conversation_is_read_again_when_a_users_code_would_read_it_otherwise(chunks):
    class Windowed(Mixer):
        window = 2

        def forward(self, tokens, context):
            q, k, v = self.qkv(self.embed(tokens)).unflatten(-1, (3, 2, 4)).unbind(-3)
            return self.head(context.attend(q, k, v, layers.sliding_window(self.window)).flatten(-2))

    own, (model, params), strength, shift = zoo.Model(module := Windowed()), small_model(), [1.0], torch.ones(16)
    steered = zoo.patch(model, {"blocks.0": lambda x, context: x + shift * strength[0]})
    for model, weights, change in (
        (own, own.init(dtype=torch.float64), lambda: setattr(module, "window", 5)),
        (steered, params, lambda: shift.mul_(2)),
        (steered, params, lambda: strength.insert(0, 3.0)),
    ):
        (row,) = checked(model, weights, prompts_of(6), 2, cache=(cache := zoo.Cache()))
        (row,) = checked(model, weights, [[*row, 1]], 2, cache=cache)
        assert chunks[-1] == (1, 2)
        change()
        checked(model, weights, [[*row, 1]], 2, cache=cache)


def test_a_conversation_is_read_again_if_a_module_reads_a_global_tensor():
    class Scaled(Mixer):
        def forward(self, tokens, context):
            return context.shift(super().forward(tokens, context) * SCALE, 2)

    model, cache = zoo.Model(Scaled()), zoo.Cache()
    (row,) = checked(model, params := model.init(dtype=torch.float64), prompts_of(6), 2, cache=cache)
    SCALE.neg_()
    checked(model, params, [[*row, 1]], 2, cache=cache)


def test_a_cache_serves_again_after_weights_that_were_not_finite():
    (model, params), cache = small_model(), zoo.Cache()
    with pytest.raises(ValueError, match="NaN"):
        checked(model, {name: x * torch.nan for name, x in params.items()}, prompts_of(9), 2, cache=cache)
    checked(model, params, prompts_of(3), 2, cache=cache)


def test_an_interrupted_step_leaves_nothing_half_written(monkeypatch):
    (model, params), cache, advance = make("recurrent"), zoo.Cache(), session.Session.advance
    (row,) = checked(model, params, prompts_of(5), 3, cache=cache)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(session.Session, "advance", lambda self: advance(self) or 1 / 0)
        checked(model, params, [[*row, 1]], 3, cache=cache)
    checked(model, params, [[*row, 1, 2]], 3, cache=cache)


@pytest.mark.parametrize("copies", [False, True])
def test_new_weights_compile_and_capture_nothing(copies, monkeypatch):
    (model, params), cache, captures = small_model(), zoo.Cache(copy_weights=copies), []
    monkeypatch.setattr(session, "captured", lambda f, device: captures.append(f) or f)
    prompts, step = prompts_of(5, 3), session._decode_step("trace")
    checked(model, params, prompts, 3, cache=cache, compile="trace")
    cache._session._replays, compiles, counts = True, step.compiles, []  # as on a GPU
    for change in Tensor.mul_, Tensor.mul_, Tensor.mul:
        params = {name: change(x, 0.9) for name, x in params.items()}
        checked(model, params, prompts, 3, cache=cache, compile="trace")
        counts.append(len(captures))
    assert counts == [2, 2, 2 if copies else 3] and step.compiles == compiles


def on_a_mesh(axes, kinds, compile):
    mesh, prompts = parallel.Mesh(device="cpu", timeout=60, **axes), prompts_of(2, 37, 5, 1, 17)
    session._CHUNK, session._SHORTEST_CACHE = 16, 8
    split = mesh.size // axes.get("data", 1)
    for kind in kinds:
        (model, params), cache = make(kind), zoo.Cache()
        options = {"stop": [3], "return_logprobs": True, "compile": compile}
        for some in (prompts, prompts[:1]):
            want = zoo.generate(model, params, some, 30, **options | {"compile": False})
            assert_close(zoo.generate(model, parallel.shard(params, mesh), some, 30, mesh=mesh, **options), want)
        rows = checked(model, params, prompts[1:2], 4, samples=4, temperature=20.0, mesh=mesh)
        assert len(set(map(tuple, rows))) == 4
        (row,) = checked(model, params, prompts[1:2], 4, mesh=mesh, cache=cache)
        checked(model, params, [[*row, 1, 2]], 4, mesh=mesh, cache=cache)
        if kind == "windows" and cache._session:
            slots = [block[0].ring.shape[3] for block in cache._session.pools.entries()]
            assert slots == [2, -(-64 // split) + (split > 1), 39]
    with pytest.raises(RuntimeError, match="prompts' hash"):
        zoo.generate(model, params, [[mesh.rank]], mesh=mesh)
    if split > 1:
        for kind in "masked", "biased":
            with pytest.warns(UserWarning, match="keeps the whole cache"):
                checked(*make(kind), prompts, 4, mesh=mesh)


@pytest.mark.quick("two")
@pytest.mark.parametrize(
    ("axes", "kinds", "compile"),
    [
        pytest.param({"seq": 2}, ["windows"], False, id="two"),
        pytest.param({"seq": 3}, ["latent", "recurrent", "longrope"], "trace", id="three"),
        pytest.param({"heads": 2, "data": 2}, ["windows"], False, id="four"),
        pytest.param({"seq": 2}, ["plain"], True, id="compiled"),
        pytest.param({"data": 2}, ["masked", "windows"], False, id="rows"),
    ],
)
def test_a_mesh_gives_one_devices_tokens(axes, kinds, compile):
    Job(on_a_mesh, axes, kinds, compile, world=parallel.Mesh.simulated(**axes).size).finish()
