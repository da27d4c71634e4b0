"""Completions that share a prompt, against a separate run of each."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import grad, jvp, vmap
from torch.testing import assert_close

import layers
import parallel
import zoo
from parallel import Buckets, Mesh
from tests.layers.test_recurrent import DIM, Operations
from tests.parallel.test_recurrent_sharded import Hybrid
from tests.zoo.small import Mixer, raw_gradient, small_model
from tests.zoo.test_families import CASES, VARIANTS, case, cases  # noqa: F401
from zoo._errors import InputError


def drawn(*shapes, vocab=9, seed=0):
    """Each shape is a prompt's length, and then those of its completions."""
    generator = torch.Generator().manual_seed(seed)
    ids = [[torch.randint(vocab, (n,), generator=generator).tolist() for n in shape] for shape in shapes]
    return [(prompt, completions) for prompt, *completions in ids]


# Prompts and completions that are shorter than a convolution, and longer than a window or a chunk.
IDS = drawn((11, 6, 1, 2, 7), (1, 3, 2), (2, 0, 5), (3, 2))
GROUPS = zoo.Groups.from_ids(IDS, Buckets([31], 62))


def separately(logits_of, ids):
    """For each completion, its tokens' log-probabilities."""
    found = []
    for prompt, completions in ids:
        for completion in completions:
            logprobs = logits_of(torch.tensor(prompt + completion))[len(prompt) - 1 : -1].log_softmax(-1)
            found.append(logprobs[torch.arange(len(completion)), torch.tensor(completion, dtype=torch.int64)])
    return found


def sums_separately(model, params, ids):
    return torch.stack([x.sum() for x in separately(lambda tokens: model(params, tokens), ids)])


def with_gradient(f):
    return grad(lambda params: ((sums := f(params)).sin().sum(), sums), has_aux=True)


TRANSFORMS = {
    "grad": with_gradient,
    "jvp of grad": lambda f: lambda p: jvp(with_gradient(f), (p,), ({name: w.cos() for name, w in p.items()},)),
    "vmap of grad": lambda f: lambda p: vmap(with_gradient(f))({n: torch.stack([w, w / 2]) for n, w in p.items()}),
}


def check(model, params, mesh=None, ids=IDS, groups=GROUPS, transform="grad", wrap=lambda f: f):
    count = sum(len(completions) for _, completions in ids)
    ours = wrap(TRANSFORMS[transform](lambda params: zoo.completion_logprobs(model, params, groups, mesh)[:count]))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* rows of padding")
        assert_close(ours(params), TRANSFORMS[transform](lambda params: sums_separately(model, params, ids))(params))


def hybrid(*kinds, **options):
    model = zoo.Model(Hybrid(*kinds), **options)
    return model, model.init(dtype=torch.float64)


def windowed(**options):
    model, params = small_model(windows=(5, None))
    return model.with_options(**options), params


@pytest.mark.parametrize("name", CASES | VARIANTS)
@pytest.mark.quick("mistral", "qwen3_next", "nemotron_h", "lfm2", "gemma4_text", "deepseek_v3", "gpt_oss", "gpt2")
def test_every_family(case):  # noqa: F811
    ids, groups = IDS, GROUPS
    if any(rope and rope.scaling in ("dynamic", "longrope") for rope in case.model.config._ropes()):
        with pytest.raises(InputError, match="cannot share it"):
            zoo.completion_logprobs(case.model, case.params, GROUPS)
        groups = zoo.Groups.from_ids(ids := drawn((3, 1, 3), (4, 4)), Buckets([8], 16))
    check(case.model, case.wide, None, ids, groups)
    with torch.no_grad():
        theirs = separately(lambda tokens: case.oracle(tokens[None]).logits[0], ids)
    assert_close(-zoo.token_losses(case.model, case.params, groups), groups.spread(theirs), rtol=0, atol=1e-4)


@pytest.mark.parametrize("make", [hybrid, windowed])
@pytest.mark.parametrize("layout", ["contiguous", "zigzag", "striped", "balanced"])
@pytest.mark.parametrize("strategy", ["auto", "ring", "all_gather", "all_to_all"])
@pytest.mark.parametrize("axes", [{"seq": 2}, {"data": 3, "seq": 2}, {"heads": 2}, {"seq": 5, "heads": 2}], ids=str)
@pytest.mark.quick("{'seq': 2}-all_to_all-zigzag-hybrid", "{'seq': 5, 'heads': 2}-ring-*d-windowed")
def test_every_mesh(axes, strategy, layout, make):
    model, params = make(layout=layout, strategy=strategy)
    if strategy == "all_to_all" and axes.get("seq") == 5:
        with pytest.raises(ValueError, match="to share"):
            check(model, params, Mesh.simulated(**axes))
    else:
        check(model, params, Mesh.simulated(**axes))


@pytest.mark.parametrize(
    ("seq", "compile", "transform"),
    [
        *((seq, False, transform) for seq in (1, 2) for transform in TRANSFORMS),
        *((1, "trace", transform) for transform in TRANSFORMS),
        (2, "trace", "grad"),
        (1, True, "grad"),
    ],
)
@pytest.mark.quick("1-False-*of grad", "1-trace-grad")
def test_transforms_and_jit(seq, compile, transform):
    wrap = (lambda f: parallel.jit(f, compile=compile)) if compile else lambda f: f
    check(*hybrid(remat="full"), Mesh.simulated(seq=seq) if seq > 1 else None, transform=transform, wrap=wrap)


@pytest.mark.slow
@given(st.lists(st.lists(st.integers(1, 70), min_size=2, max_size=4), min_size=1, max_size=3))
def test_any_lengths(shapes):
    (model, params), ids = hybrid(), drawn(*shapes)
    expected = sums_separately(model, params, ids)
    sums = zoo.completion_logprobs(model, params, zoo.Groups.from_ids(ids))
    assert_close(sums[: len(expected)], expected)
    assert not sums[len(expected) :].any()


def test_runs_longer_than_a_chunk_of_the_forks():
    ids = drawn((70, 65, 3, 130), (64, 64, 1))
    check(*hybrid(), None, ids, zoo.Groups.from_ids(ids))


def test_a_users_module_with_shifts_and_plain_logits():
    model = zoo.Model(Mixer())
    check(model, model.init(dtype=torch.float64))


def test_a_far_shift_takes_operations_in_proportion():
    context = layers.Context.create(GROUPS.tokens, GROUPS.segments, mask=GROUPS.mask)
    with Operations() as near:
        found = context.shift(GROUPS.positions + 1, 10)
    with Operations() as far:
        context.shift(GROUPS.positions + 1, 100)
    assert torch.equal(found, (GROUPS.positions - 9).clamp(min=0)) and len(far.seen) < 10 * len(near.seen)


class OwnChunks(nn.Module):
    """A running sum of outer products, with a matrix for its transition."""

    def __init__(self):
        super().__init__()
        self.embed = layers.Embedding(9, DIM, std=0.3)

    def forward(self, tokens, context):
        def summarize(starts, x):
            document = starts.cumsum(1)
            sees = (document[:, :, None] == document[:, None]).tril().to(x.dtype)
            kept = (document == 0)[..., None].to(x.dtype)
            update = (x * sees[:, -1, :, None]).mT @ x
            return kept[:, -1:] * torch.eye(DIM), update, lambda state: kept * x @ state + (x @ x.mT * sees) @ x

        x = self.embed(tokens)
        x = x + context.shift(tokens, 2)[..., None] / 9
        return layers.Logits(context.recur(x, summarize=summarize, chunk_size=4, matrix=True), self.embed.weight)


def test_a_users_own_chunks_are_right_and_warn_of_their_cost():
    model = zoo.Model(OwnChunks())
    with pytest.warns(UserWarning, match="chunks of one token"):
        check(model, model.init(dtype=torch.float64))


@pytest.mark.parametrize(
    "options",
    [
        {"alibi": True},
        {"score_mod": lambda score, b, h, q, k: score + (q - k)},
        {"mask": layers.chunked(4)},
        {"mask": layers.mask_from_fn(lambda b, h, q, k: q - k < 3)},
    ],
    ids=["alibi", "score_mod", "chunked", "mask_from_fn"],
)
@pytest.mark.parametrize("mesh", [None, Mesh.simulated(seq=2)], ids=["alone", "mesh"])
def test_what_counts_places_in_the_row_is_refused(mesh, options):
    class Counting(OwnChunks):
        def forward(self, tokens, context):
            x = self.embed(tokens)[..., None, :]
            return layers.Logits(context.attend(x, x, x, **options)[..., 0, :], self.embed.weight)

    model = zoo.Model(Counting())
    with pytest.raises(ValueError, match=r"counts places in the row.*zoo.Batch"):
        zoo.completion_logprobs(model, model.init(), GROUPS, mesh)


def test_the_mask_serves_the_model_and_plain_attention():
    groups = zoo.Groups.from_ids([([1, 2, 3], [[4], [6]])], Buckets([7]))
    seen = [[0], [0, 1], [0, 1, 2], [0, 1, 2, 3], [0, 1, 4], [0, 1, 4, 5], []]
    for size in 2, 3, 9:
        dense = (layers.sliding_window(size) & groups.mask).dense(7)[0]
        assert [row.nonzero()[:, 0].tolist() for row in dense] == [keys[-size:] for keys in seen]
    assert "<svg" in groups.mask._repr_svg_()
    with pytest.raises(ValueError, match="must not see each other"):
        groups.mask | layers.causal()
    model, params = windowed()
    logits = model(params, groups.tokens, groups.segments, mask=groups.mask)
    assert_close(logits[0, [0, 1, 4, 5]], model(params, torch.tensor([1, 2, 3, 6])))


@pytest.mark.parametrize("pad", [None, 0])
def test_a_reward_model_scores_each_completion(pad):
    model, params = small_model(labels=2, windows=(5, None), extras={} if pad is None else {"pad_token_id": pad})
    ids = [*IDS, ([4, 2, 0, 0], [[3, 0], [0], [5]]), ([0], [[0, 1], [0]]), ([0, 0], [[7], []])]
    rows = [zoo.Batch.from_tokens(torch.tensor(prompt + each)) for prompt, completions in ids for each in completions]
    expected = torch.stack([zoo.scores(model, params, row)[0] for row in rows])
    found = zoo.scores(model, params, zoo.Groups.from_ids(ids, Buckets([40], 80)), Mesh.simulated(data=2, seq=2))
    assert_close(found[: len(rows)], expected)
    assert found.shape == (80, 2) and not found[len(rows) :].any()


def test_new_groups_compile_nothing():
    model, params = windowed()
    f = parallel.jit(lambda groups: zoo.completion_logprobs(model, params, groups), compile="trace")
    for ids in IDS, drawn((2, 1)), drawn(*[(3, 1, 1)] * 10):
        expected = sums_separately(model, params, ids)
        assert_close(f(zoo.Groups.from_ids(ids))[: len(expected)], expected)
    assert f.compiles == 1


def test_some_rows_keep_their_completions_in_order():
    model, params = windowed()
    whole = zoo.completion_logprobs(model, params, GROUPS)
    for row in range(2):
        some = GROUPS.rows([row])
        numbers = some.completions[some.completions >= 0].unique()
        assert_close(zoo.completion_logprobs(model, params, some)[: len(numbers)], whole[numbers])
    assert_close(GROUPS.sums(-zoo.token_losses(model, params, GROUPS)), whole)


@pytest.mark.slow
def test_torch_compile_keeps_the_check_of_the_numbers():
    sums = torch.compile(vmap(lambda groups: groups.sums(groups.targets)), fullgraph=True, backend="aot_eager")
    assert_close(sums(zoo.Groups(*(x[None] for x in GROUPS)))[0], GROUPS.sums(GROUPS.targets))
    with pytest.raises(RuntimeError, match="Two completions have one number"):
        sums(zoo.Groups(*(x[None] for x in GROUPS.rows([0, 0]))))


def test_a_single_row_is_never_cut_as_if_its_tokens_were_rows():
    row = zoo.Groups.from_ids(IDS).rows(0)
    with pytest.raises(ValueError, match="accumulate=2 needs"):
        raw_gradient(*windowed(), row, accumulate=2, compile=False)
    with pytest.raises(ValueError, match="single row"):
        row.rows(slice(4))


def test_completions_with_one_number_are_refused():
    (model, params), scorer = windowed(), small_model(labels=1)
    joined = zoo.Groups(*map(torch.cat, zip(zoo.Groups.from_ids(IDS[:1]), zoo.Groups.from_ids(IDS[1:]), strict=True)))
    for groups in joined, GROUPS.rows([0, 0]):
        for use in (
            lambda groups: zoo.completion_logprobs(model, params, groups),
            lambda groups: zoo.scores(*scorer, groups),
            lambda groups: groups.spread([1.0] * 8),
            parallel.jit(lambda groups: groups.sums(groups.targets), compile="trace"),
        ):
            with pytest.raises(RuntimeError, match="Two completions have one number"):
                use(groups)


def test_a_completion_has_the_length_of_its_separate_run():
    model, params = windowed()
    ids = [(prompt, [each for each in completions if each]) for prompt, completions in IDS]

    def before_the_last(x, context):
        return x + x.flip(-1) * (context.positions == context.lengths - 2)[..., None]

    check(zoo.patch(model, {"blocks.0": before_the_last}), params, Mesh.simulated(seq=2), ids, zoo.Groups.from_ids(ids))


def test_a_users_own_rope_that_depends_on_the_length_is_refused():
    module = Mixer()
    module.qkv.rope = layers.Rope(scaling="dynamic", factor=4.0, original_length=20)
    with pytest.raises(InputError, match="cannot share it"):
        zoo.completion_logprobs(model := zoo.Model(module), model.init(), GROUPS)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.int32])
def test_ids_from_a_token_file(dtype):
    ids = [(np.array(prompt, dtype), [np.array(x, dtype) for x in completions]) for prompt, completions in IDS]
    assert_close(zoo.Groups.from_ids(ids), zoo.Groups.from_ids(IDS))


def test_values_go_to_their_completions():
    lengths = torch.tensor([len(completion) for _, completions in IDS for completion in completions])
    values = torch.arange(1.0, len(lengths) + 1)
    assert_close(GROUPS.sums(GROUPS.spread(values))[: len(values)], values * lengths)
    own = [completion for _, completions in IDS for completion in completions]
    assert torch.equal(GROUPS.spread(own), GROUPS.targets.clamp(min=0))
    assert torch.equal(zoo.Groups.from_ids(IDS, Buckets([64], 320)).rows([4]).spread([]), torch.zeros(1, 64))
    with pytest.raises(InputError, match="each of the 9 completions"):
        GROUPS.spread(values[1:])
    with pytest.raises(InputError, match="Completion 0 has 6 tokens"):
        GROUPS.spread([[1.0]] * 9)


@pytest.mark.parametrize(("tokens", "length"), [(2, 64), (65, 128), (1024, 1024), (1025, 1280), (20480, 20480)])
def test_default_lengths(tokens, length):
    assert zoo.Groups.from_ids([([0] * (tokens - 1), [[0]])]).tokens.shape == (1, length)


def test_buckets_give_the_shortest_rows_that_hold_the_groups():
    buckets = Buckets([8, 16], 32)
    for sizes, shape in ([8, 4, 4, 8, 8], (4, 8)), ([9, 2], (2, 16)), ([6] * 4 + [4] * 2, (2, 16)):
        assert zoo.Groups.from_ids(drawn(*[(n - 1, 1) for n in sizes]), buckets).tokens.shape == shape
    with pytest.raises(InputError, match="the longest 17, and do not fit into 2 × 16"):
        zoo.Groups.from_ids(drawn((16, 1)), buckets)


@pytest.mark.parametrize(
    "groups",
    [[], [([], [[1]])], [([1], [])], [([1], [2, 3])], [("text", ["more"])], [([1.0], [[2]])], [([1], [[-100]])], [[1]]],
    ids=str,
)
def test_bad_groups_are_named(groups):
    with pytest.raises(InputError, match="Group"):
        zoo.Groups.from_ids(groups)


def test_private_training_refuses_groups():
    model, params = windowed()
    with pytest.raises(TypeError, match="one example in each row"):
        zoo.per_example_norms(model, params, GROUPS)
    rows = [{"prompt": "a", "chosen": "b", "rejected": "c"}] * 4
    pairs = zoo.batches(rows, zoo.Tokenizer.bytes(), Buckets([16]), pack=False, preferences=True)
    with pytest.raises(InputError, match="preference pairs"):
        zoo.private_step(model, zoo.optim.sgd(0.1), pairs, batch_size=2, clip=1, noise_multiplier=1)
