"""One battery over every family and RoPE scaling, on tiny checkpoints that transformers writes and judges."""

import copy
import dataclasses
import json
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import layers
import parallel
import zoo
from layers import Rope
from parallel._jit.ir import calls
from tests.zoo import family_cases_experts
from tests.zoo.small import norms_row_by_row, packed_batch, raw_gradient, small_model, watch_logits
from tests.zoo.test_pretrained import EXACT, SIZES, TOKENS, agree, edit, edit_tensors, read, write
from zoo._errors import InputError
from zoo._generation import session
from zoo._generation.context import CachedContext, with_cache
from zoo._models.losses import balancing_loss
from zoo._pretrained.config_file import _parse
from zoo._pretrained.families import FAMILIES
from zoo._privacy.uses import uses_in

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ORIGINAL = "original_max_position_embeddings"
GROUPED = dict(SIZES, num_key_value_heads=2)
ROUTED = dict(GROUPED, num_experts_per_tok=2, router_aux_loss_coef=0.3)
GEMMA = dict(GROUPED, head_dim=12, query_pre_attn_scalar=5, sliding_window=4)
GPT2 = dict(vocab_size=50, n_embd=32, n_layer=2, n_head=4, n_positions=24, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
MAMBA2 = dict(
    vocab_size=50, hidden_size=16, num_hidden_layers=2, num_heads=4, head_dim=8, state_size=6, n_groups=2, chunk_size=8
)
NEXT = dict(ROUTED, head_dim=16, full_attention_interval=2, linear_conv_kernel_dim=3, rms_norm_eps=1e-2)
# With narrow heads or a small eps, float32 rounding moves transformers' own gradients by more than the battery allows.
NEXT |= dict(linear_num_key_heads=2, linear_num_value_heads=6, linear_key_head_dim=16, linear_value_head_dim=12)
WINDOW = dict(use_sliding_window=True, sliding_window=4)
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
LONG = {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.5, 2.5, 4.0, 8.0]}
QWEN3_5_MOE = dict(NEXT, rope_parameters={"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 1, 0]})
QWEN3_5 = {key: x for key, x in QWEN3_5_MOE.items() if key not in ("num_experts_per_tok", "router_aux_loss_coef")}
BETA, ALTERNATING = "llama_4_scaling_beta", ["sliding_attention", "full_attention"]
# Its scores are not scaled down, so it needs a larger eps still.
GEMMA4 = dict(GROUPED, head_dim=8, global_head_dim=16, sliding_window=4, final_logit_softcapping=3.0, rms_norm_eps=0.5)
SHARING = dict(num_hidden_layers=4, layer_types=ALTERNATING * 2, num_kv_shared_layers=2, use_double_wide_mlp=True)
VALUES_ARE_KEYS = dict(attention_k_eq_v=True, num_global_key_value_heads=1)
# The family, then its config.json as transformers 4 writes it. Dynamic scaling and LongRoPE start above 8 tokens.
CASES = {
    "llama-yarn": dict(GROUPED, rope_theta=50.0, rope_scaling=YARN, hidden_act="gelu"),
    "llama-dynamic": dict(GROUPED, max_position_embeddings=8, rope_scaling={"type": "dynamic", "factor": 3.0}),
    "mistral": dict(GROUPED, sliding_window=4, head_dim=6),
    "qwen2": dict(GROUPED, use_sliding_window=True, sliding_window=4, max_window_layers=1),
    "qwen3": dict(GROUPED, head_dim=12, attention_bias=True, sliding_window=4, max_window_layers=0),
    "smollm3": dict(GROUPED, no_rope_layer_interval=2, use_sliding_window=True, sliding_window=4, mlp_bias=True),
    "phi3": dict(GROUPED, sliding_window=6, partial_rotary_factor=0.5),
    "phi3-longrope": GROUPED | {"max_position_embeddings": 32, ORIGINAL: 8, "rope_scaling": {"type": "su", **LONG}},
    "olmo2": dict(GROUPED, attention_bias=True),
    "gemma2": dict(GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3_text": dict(
        GEMMA,
        sliding_window_pattern=2,
        rope_theta=300.0,
        rope_local_base_freq=20.0,
        rope_scaling={"rope_type": "linear", "factor": 4.0},
    ),
    "gpt2": GPT2,
    "gpt_neox": dict(SIZES, rotary_pct=0.5, rotary_emb_base=100),
    "mixtral": dict(ROUTED, num_local_experts=4, sliding_window=6),
    "qwen3_moe": dict(ROUTED, num_experts=5, moe_intermediate_size=12, num_hidden_layers=3, mlp_only_layers=[1]),
    "gpt_oss": dict(ROUTED, num_local_experts=4, head_dim=12, sliding_window=4, swiglu_limit=1.5),
    "mamba2": MAMBA2,
    "qwen3_next": dict(NEXT, num_experts=4, moe_intermediate_size=12, shared_expert_intermediate_size=8),
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": dict(QWEN3_5_MOE, num_experts=4, moe_intermediate_size=12, shared_expert_intermediate_size=8),
    "granite": dict(
        GROUPED, embedding_multiplier=3, residual_multiplier=0.4, attention_multiplier=0.2, logits_scaling=1.5
    ),
    "olmo3": dict(GROUPED, sliding_window=4, layer_types=ALTERNATING, rope_theta=500000, rope_scaling=YARN),
    "ministral3": dict(GROUPED, head_dim=12, rope_parameters=dict(YARN, rope_theta=50.0, **{ORIGINAL: 7, BETA: 0.5})),
    "lfm2": dict(GROUPED, full_attn_idxs=[1], block_multiple_of=8, block_ffn_dim_multiplier=1.3, conv_bias=True),
    "gemma4_text": dict(GEMMA4, **SHARING, hidden_size_per_layer_input=6, vocab_size_per_layer_input=50),
    "gemma4_text-experts": dict(
        GEMMA4,
        **VALUES_ARE_KEYS,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=12,
    ),
    "gemma4_unified_text": dict(GEMMA4, **VALUES_ARE_KEYS, attention_bias=True),
}
# These change only the translation or the angles, so transformers alone judges them.
VARIANTS = {
    "llama-yarn-options": dict(
        GROUPED, rope_theta=50.0, rope_scaling=dict(YARN, beta_fast=4.0, beta_slow=0.5, truncate=False)
    ),
    "llama-longrope": dict(GROUPED, rope_scaling={"rope_type": "longrope", "factor": 3.0, ORIGINAL: 24, **LONG}),
    "mistral-no-window": dict(GROUPED, sliding_window=None, rope_scaling=dict(YARN, mscale=2.0, mscale_all_dim=0.5)),
    "qwen2-yarn": dict(GROUPED, tie_word_embeddings=True, rope_scaling=dict(YARN, attention_factor=0.8)),
    "gemma2-no-caps": dict(
        GEMMA, attn_logit_softcapping=None, final_logit_softcapping=None, layer_types=["full_attention"] * 2
    ),
    "gemma3_text-scaled-windows": dict(
        GEMMA,
        layer_types=["full_attention", "sliding_attention"],
        rope_parameters={"full_attention": {"rope_type": "default"}, "sliding_attention": YARN},
    ),
    "qwen3_moe-sparse": dict(
        ROUTED, num_experts=3, moe_intermediate_size=8, decoder_sparse_step=2, norm_topk_prob=True, **WINDOW
    ),
    "gpt_oss-unscaled": dict(
        ROUTED, num_local_experts=3, rope_scaling={"rope_type": "default"}, layer_types=["full_attention"] * 2
    ),
    "mamba2-options": dict(
        MAMBA2, use_bias=True, use_conv_bias=False, conv_kernel=2, time_step_limit=[0.5, 0.9], tie_word_embeddings=True
    ),
    "qwen3_next-dense": dict(
        NEXT, num_experts=0, attention_bias=True, layer_types=["full_attention", "linear_attention"], rope_scaling=YARN
    ),
    "gpt2-by-layer": dict(GPT2, scale_attn_by_inverse_layer_idx=True),
    "olmo3-thetas": dict(
        GROUPED,
        sliding_window=4,
        layer_types=ALTERNATING,
        rope_parameters={
            "full_attention": dict(YARN, rope_theta=70.0),
            "sliding_attention": dict(YARN, rope_theta=9.0),
        },
    ),
    "ministral3-plain": dict(GROUPED, sliding_window=4, rope_parameters={"rope_type": "default", ORIGINAL: 8, BETA: 0}),
    "ministral3-outer-length": dict(GROUPED, rope_parameters=dict(YARN, **{BETA: 0.5}), **{ORIGINAL: 7}),
    "lfm2-old-keys": dict(GROUPED, block_ff_dim=24, block_auto_adjust_ff_dim=False, tie_embedding=False, conv_L_cache=4)
    | {"layer_types": ["full_attention", "conv"]},
    "gemma4_unified_text-sharing": dict(
        GEMMA4 | SHARING | VALUES_ARE_KEYS,
        rope_parameters={
            "full_attention": dict(rope_type="proportional", rope_theta=30.0, partial_rotary_factor=0.7, factor=2.0),
            "sliding_attention": dict(YARN, rope_theta=20.0),
        },
    ),
    "gpt2-unscaled": dict(GPT2, n_inner=40, scale_attn_weights=False, tie_word_embeddings=False),
    "gpt_neox-serial": dict(
        SIZES,
        use_parallel_residual=False,
        attention_bias=False,
        tie_word_embeddings=True,
        rotary_pct=0.75,
        max_position_embeddings=8,
        rope_scaling={"type": "dynamic", "factor": 2.0},
    ),
}
CASES |= family_cases_experts.CASES
VARIANTS |= family_cases_experts.VARIANTS
BATCH = packed_batch([9, 3, 8, -2], [13, 9])  # documents on both sides of 8 tokens, and of 8 exactly
battery = pytest.mark.parametrize("name", CASES)
with_variants = pytest.mark.parametrize("name", CASES | VARIANTS)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    made = {}

    def case(name):
        if name not in made:
            keys = (CASES | VARIANTS)[name] | dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
            keys["model_type"], folder = name.partition("-")[0], tmp_path_factory.mktemp(name)
            oracle = write(
                folder,
                transformers.AutoConfig.for_model(**copy.deepcopy(keys)),
                shard="40KB" if "num_experts_per_tok" in keys else "1GB",
            )
            model, params = zoo.load(folder)
            wide = {key: x.double() for key, x in params.items()}
            made[name] = SimpleNamespace(keys=keys, folder=folder, oracle=oracle, model=model, params=params, wide=wide)
        return made[name]

    return case


@pytest.fixture
def case(cases, name):
    return cases(name)


def gradient_of(oracle, loss, folder):
    """Under our names. It goes through a checkpoint, since transformers has other names and shapes in memory."""
    oracle = copy.deepcopy(oracle)
    loss(oracle).backward()
    for p in oracle.parameters():
        p.data = p.grad
    for name, buffer in oracle.named_buffers():  # what transformers does not train, we give no gradient
        buffer.mul_(0 if name in oracle.state_dict() else 1)
    oracle.save_pretrained(folder)
    return zoo.load(folder)[1]


def test_every_family_is_in_the_battery():
    assert {name.partition("-")[0] for name in CASES} == FAMILIES.keys()


@battery
@pytest.mark.quick("gemma4_text")
def test_per_example_norms_with_and_without_dropout(case):
    model, params = case.model, case.wide
    want = norms_row_by_row(model, params, BATCH)
    assert_close(zoo.per_example_norms(model, params, BATCH), want)
    uses = uses_in(model._module, params, BATCH.tokens[:1], torch.float64)
    kept = [name for name, x in params.items() if x.dim() > 1 and name not in (*uses.once, uses.head)]
    assert [name for name in kept if not name.endswith(("bias", "conv1d.weight", "conv.weight"))] == []
    dropping = model.with_dropout(0, 0.3)
    dropped = zoo.per_example_norms(dropping, params, BATCH, parallel.Mesh.simulated(seq=2))
    assert_close(dropped[:1], norms_row_by_row(dropping, params, BATCH.rows([0])))
    assert not torch.isclose(dropped, want).any()


@with_variants
def test_logits_and_gradients_equal_transformers(case, tmp_path):
    model, params, oracle = case.model, case.params, case.oracle
    with torch.no_grad():  # the short rows first: transformers keeps the frequencies of the longest so far
        for length in (5, 8, 9, 24):
            assert_close(model(params, TOKENS[:, :length]), oracle(TOKENS[:, :length]).logits, rtol=0, atol=1e-4)
    expected = gradient_of(oracle, lambda oracle: oracle(TOKENS, labels=TOKENS).loss, tmp_path)
    grads = grad(lambda params: zoo.loss(model, params, zoo.Batch.from_tokens(TOKENS)))(params)
    assert_close(grads, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss", "qwen3_next", "qwen3_5_moe_text"])
def test_the_training_loss_is_that_of_transformers_with_its_balancing_loss(case, tmp_path):
    real = torch.arange(24) < torch.tensor([[24], [15]])
    batch = zoo.Batch.from_tokens(TOKENS, real.long() - 1)
    inputs = dict(attention_mask=real.long(), labels=TOKENS.where(real, -100), output_router_logits=True)
    expected = case.oracle(TOKENS, **inputs)
    gradient, metrics = raw_gradient(case.model, case.params, batch, compile=False)
    assert_close((metrics["loss"], metrics["balancing_loss"]), (expected.loss, expected.aux_loss))
    assert_close(metrics["cross_entropy"], zoo.loss(case.model, case.params, batch))
    assert_close(balancing_loss(case.model, case.params, batch), expected.aux_loss)
    expected = gradient_of(case.oracle, lambda oracle: oracle(TOKENS, **inputs).loss, tmp_path)
    assert_close(gradient, expected, rtol=1e-4, atol=1e-6)


@with_variants
def test_transformers_loads_what_is_saved(case, tmp_path):
    zoo.save(case.model, case.params, tmp_path)
    agree(read(tmp_path), case.model, case.params)
    model, params = zoo.load(tmp_path)
    assert (model.config, model.config.extras) == (case.model.config, case.model.config.extras)
    assert_close(params, case.params, **EXACT)
    assert len({p.untyped_storage().data_ptr() for p in params.values()}) == len(params)


@battery
def test_peft_loads_the_default_adapters(case, tmp_path):
    model, params = zoo.lora.add(case.model, case.params, rank=2)
    params = {name: torch.randn_like(x) / 8 if "lora_b" in name else x for name, x in params.items()}
    zoo.lora.save(model, params, tmp_path)
    agree(peft.PeftModel.from_pretrained(read(case.folder), tmp_path), model, params)


@pytest.mark.parametrize("name", ["mamba2"])
def test_an_adapter_that_peft_refuses_is_not_written(case, tmp_path):
    with pytest.raises(InputError, match=r"peft has no layer .*out_proj"):
        zoo.lora.save(*zoo.lora.add(case.model, case.params, targets="blocks.*"), tmp_path)


@with_variants
def test_keys_of_transformers_4_mean_the_same(case):
    assert _parse(case.keys, "the old keys") == case.model.config


@pytest.mark.parametrize("family", FAMILIES)
def test_omitted_keys_have_the_defaults_of_transformers(family):
    given = {"head_dim": 128} if family == "glm4_moe" else {}  # half of its default is odd, and cannot rotate
    spelled = transformers.AutoConfig.for_model(family, **given).to_json_string(use_diff=False)
    spelled, bare = _parse(json.loads(spelled), "all keys"), _parse({"model_type": family, **given}, "no keys")
    assert bare == spelled
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        assert bare.extras.get(key) == spelled.extras.get(key)


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"])
def test_a_null_fraction_rotates_whole_heads_as_in_transformers(family):
    keys = {"head_dim": 16, "partial_rotary_factor": None}
    theirs = transformers.AutoConfig.for_model(family, **keys).rope_parameters.get("partial_rotary_factor", 1)
    assert _parse({"model_type": family, **keys}, "the keys").rope.fraction == theirs == 1


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("deepseek_v3", {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}),
        ("glm4_moe_lite", {"topk_method": "noaux_tc"}),
        ("lfm2", {"block_dim": 32, "conv_dim": 32, "block_ff_dim": 48, "full_attn_idxs": [1]}),
        ("nemotron_h", {"n_shared_experts": 1, "attention_bias": False, "mamba_proj_bias": False, "norm_eps": 1e-5}),
    ],
)
def test_an_export_has_the_published_keys_that_only_other_programs_read(case, keys, tmp_path):
    zoo.save(case.model, case.params, tmp_path)
    assert keys.items() <= json.loads((tmp_path / "config.json").read_text()).items()


@battery
def test_packed_equals_separate(case):
    packed = case.model(case.wide, BATCH.tokens, BATCH.segments)
    for row, segments in enumerate(BATCH.segments):
        for document in segments[segments >= 0].unique():
            own = segments == document
            assert_close(packed[row, own], case.model(case.wide, BATCH.tokens[row, own]))


@battery
def test_a_ring_equals_one_device(case):
    def gradient_and_losses(mesh):
        def f(params):
            each = zoo.token_losses(case.model.with_options(strategy="ring"), params, BATCH, mesh)
            return each.sin().sum(), each

        return grad(f, has_aux=True)(case.wide)

    assert_close(gradient_and_losses(parallel.Mesh.simulated(seq=3)), gradient_and_losses(None))


@battery
def test_per_example_gradients_equal_a_loop(case):
    gradient = grad(lambda params, row: zoo.loss(case.model, params, row))
    each = vmap(gradient, (None, 0))(case.wide, BATCH)
    for i in range(2):
        assert_close({key: x[i] for key, x in each.items()}, gradient(case.wide, zoo.Batch(*(x[i] for x in BATCH))))


@pytest.mark.parametrize(
    ("name", "kinds"), [("phi3-longrope", 1), ("gemma3_text", 2), ("smollm3", 2), ("gpt2", 1), ("qwen3_next", 2)]
)
@pytest.mark.quick("phi3-longrope-*", "gemma3_text-*", "qwen3_next-*")
def test_a_traced_step_is_right_and_has_one_region_for_each_kind_of_block(case, kinds, monkeypatch):
    traced, trace = [], calls.trace
    monkeypatch.setattr(calls, "trace", lambda *args: traced.append(None) or trace(*args))
    model = zoo.Model(dataclasses.replace(case.model.config, layers=2 * kinds, init_std=0.2))
    params = model.init(dtype=torch.float64)
    assert_close(raw_gradient(model, params, BATCH), raw_gradient(model, params, BATCH, compile=False))
    assert len(traced) == 1 + kinds  # and the step itself


@battery
def test_cached_decoding_equals_that_of_transformers(case):
    prompt = TOKENS[:, :10]
    expected = read(case.folder).generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8)
    assert_close(zoo.generate(case.model, case.params, prompt, 8, compile=False), expected)


@battery
def test_cached_logits_equal_the_full_forward(case, monkeypatch):
    """The prompt takes two chunks. With dynamic scaling, cached keys keep their angles, here and in transformers."""
    seen, scaling = watch_logits(monkeypatch), getattr(case.model.config.rope, "scaling", None)
    monkeypatch.setattr(session, "_CHUNK", 3)
    tokens = zoo.generate(case.model, case.params, TOKENS[:, :5], 7, compile=False)[:, :-1]
    expected = case.model(case.params, tokens)[:, 4:]
    if scaling == "longrope":
        expected = torch.stack([case.model(case.params, tokens[:, :n])[:, -1] for n in range(5, 12)], 1)
    if scaling == "dynamic":
        oracle, cache = read(case.folder), transformers.DynamicCache()
        parts = tokens.split([5] + [1] * 6, 1)
        expected = torch.stack([oracle(part, cache=cache).logits[:, -1] for part in parts], 1)
    assert_close(torch.stack(seen, 1), expected, rtol=0, atol=1e-4)


@battery
def test_prompts_of_several_lengths_are_read_together(case, monkeypatch):
    seen, prompts = watch_logits(monkeypatch), [TOKENS[0, :6], TOKENS[1, :1], TOKENS[1, :11]]
    rows, oracle = zoo.generate(case.model, case.params, prompts, 2, compile=False), read(case.folder)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    for prompt, row, logits in zip(prompts, rows, torch.stack(seen, 1), strict=True):
        alone = oracle.generate(prompt[None], attention_mask=torch.ones_like(prompt[None]), **options)
        assert_close((row, logits), (alone.sequences[0], torch.cat(alone.logits)), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("name", "attending"), [("mamba2", 0), ("qwen3_next", 1)])
def test_only_attention_makes_the_cache_grow(case, attending):
    def size(length):
        tokens = TOKENS[:1, :length]
        context = CachedContext.of(tokens, None, torch.float32)
        cache = with_cache(layers.apply, (case.model._module, case.params, tokens, context), {}, None)[1]
        return sum(x.numel() for x in tree_leaves(cache) if isinstance(x, torch.Tensor))

    config = case.model.config
    assert size(24) - size(4) == attending * 20 * 2 * config.kv_heads * config.head_dim


@pytest.mark.parametrize("changes", [{}, dict(family="mamba2", mixers=("mamba2",), mlp_dim=0, mixer_heads=8)], ids=str)
def test_recurrent_presets_export(changes, tmp_path):
    model = zoo.Model(zoo.preset("tiny" if changes else "hybrid", **changes))
    zoo.save(model, params := model.init(), tmp_path)
    agree(read(tmp_path), model, params)


@battery
def test_bfloat16_products(case):
    hidden = case.model.with_options(precision="bfloat16").hidden(case.params, TOKENS)
    exact = case.model.hidden(case.params, TOKENS)
    assert hidden.dtype == torch.bfloat16
    assert (hidden - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("name", ["llama-dynamic", "phi3-longrope"])
def test_given_positions_decide_the_length(case):
    positions = torch.arange(40, 45)[None]
    expected = read(case.folder)(TOKENS[:1, :5], position_ids=positions).logits
    for segments in (None, torch.zeros(5, dtype=torch.int64)):
        assert_close(
            case.model(case.params, TOKENS[:1, :5], segments, positions=positions), expected, rtol=0, atol=1e-4
        )


@pytest.mark.parametrize("name", ["gpt2"])
def test_learned_positions_limit_documents_and_not_rows(case):
    tokens = TOKENS.flatten()
    assert_close(case.model(case.wide, tokens, torch.arange(48) // 24), case.model(case.wide, TOKENS).flatten(0, 1))
    with pytest.raises(IndexError, match="Cut documents to 24 tokens"):
        case.model(case.params, tokens)


@pytest.mark.parametrize(
    ("name", "prefix", "attention"),
    [("gpt2", "transformer.", "h.0.attn"), ("gpt_neox", "", "gpt_neox.layers.0.attention")],
)
def test_stale_masks_are_skipped_and_real_biases_are_not(case, prefix, attention, tmp_path):
    folder = shutil.copytree(case.folder, tmp_path / "old")
    stale = {f"{attention}.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool), f"{attention}.masked_bias": torch.ones(())}
    edit_tensors(folder, lambda stored: {key.removeprefix(prefix): x for key, x in stored.items()} | stale)
    assert_close(zoo.load(folder)[1], case.params, **EXACT)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen2", {"use_sliding_window": False}, "no window.*use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types.*linear_attention"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers.*2 layers"),
        (
            "phi3",
            {"rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.5, **LONG}},
            "2 rotated pairs",
        ),
        ("phi3", {"rope_parameters": {"rope_type": "longrope", "long_mscale": 1.2, **LONG}}, "long_mscale"),
        ("phi3", {"rope_parameters": LONG | {"rope_type": "longrope", "long_factor": ["1"]}}, "long_factor.*numbers"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "each layer type"),
        ("mixtral", {"num_experts": 3}, "num_experts.*differ"),
        ("mixtral", {"num_experts_per_tok": 5}, "active_experts must be from 1 to experts"),
        ("qwen3_moe", {"mlp_only_layers": ["1"]}, "mlp_only_layers"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "quantised.*awq"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("mamba2", {"expand": 3}, "expand"),
        ("mamba2", {"time_step_limit": ["0", 1]}, "time_step_limit"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "no earlier layer is of their kind"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 2}}}, "sliding_window.*not implemented"),
        ("gemma4_text", {"vocab_size": 60}, "for 50 tokens, fewer than its vocabulary"),
        ("gemma4_unified_text", {"enable_moe_block": True}, "enable_moe_block"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "multiple of its 4 key heads"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"]}, "layer_types"),
        ("gpt2", {"activation_function": "mish"}, "activation_function.*mish"),
        ("gpt_neox", {"rope_parameters": {"partial_rotary_factor": 0.4}}, "fraction.*must be even"),
    ],
)
def test_refused_settings(case, keys, message, tmp_path):
    shutil.copytree(case.folder, tmp_path, dirs_exist_ok=True)
    edit(tmp_path / "config.json", **keys)
    with pytest.raises(InputError, match=message):
        zoo.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("llama-yarn", {"qk_norm": "head", "logit_softcap": 5.0}, "cannot express qk_norm='head', logit_softcap"),
        ("llama-yarn", {"rope": (Rope(), None)}, "cannot express rope"),
        ("llama-yarn", {"rope": Rope(fraction=0.5)}, "cannot express rope"),
        ("llama-dynamic", {"max_length": 64}, "max_length to 8"),
        ("mistral", {"windows": (4, None)}, "cannot express windows"),
        ("qwen2", {"windows": (4, 5)}, "cannot express windows"),
        ("qwen3", {"attention_bias": "qkv"}, "cannot express attention_bias"),
        ("phi3", {"rope": Rope(scaling="yarn", factor=2.0)}, 'Use "longrope"'),
        ("gemma2", {"attention_scale": 0.3}, "cannot express attention_scale"),
        ("gemma3_text", {"attention_softcap": 5.0}, "cannot express attention_softcap"),
        ("mistral", {"experts": 4}, "cannot express experts=4"),
        ("mistral", {"family": "mixtral"}, "must have experts"),
        ("mixtral", {"expert_dim": 8, "expert_layers": (True, False)}, "cannot express expert_dim=8, expert_layers"),
        ("gpt_oss", {"swiglu_limit": None}, "cannot express swiglu_limit"),
        ("mistral", {"mixers": ("mamba2", "attention")}, "cannot express .*mixers"),
        ("mamba2", {"mlp_dim": 8}, "cannot express mlp_dim"),
        ("mamba2", {"dim": 12}, "multiple of dim"),
        ("qwen3_next", {"shared_expert_dim": None}, "cannot express shared_expert_dim"),
        ("granite", {"family": "llama", "attention_scale": None}, "cannot express wiring"),
        ("ministral3", {"attention_scale": 0.5}, "cannot express attention_scale"),
        ("gemma4_text", {"rope": Rope(scaling="yarn", factor=2.0, turning=0.5)}, 'scaling "yarn".*Use "linear"'),
        ("gemma4_text", {"family": "gemma4_unified_text"}, "cannot express wiring"),
        ("gpt2", {"kv_heads": 2}, "cannot express kv_heads"),
    ],
)
def test_refused_saves(case, fields, message, tmp_path):
    model = zoo.Model(dataclasses.replace(case.model.config, **fields))
    with pytest.raises(InputError, match=message):
        zoo.save(model, model.init(), tmp_path)


@pytest.mark.parametrize(
    "fields",
    [
        {"norm": "batch"},
        {"qk_norm": True},
        {"activation": "relu"},
        {"logit_softcap": 0},
        {"rope": ()},
        {"experts": -1},
        {"mixers": "mamba2"},
        {"state_dim": 8},
        {"conv_bias": False, "mixers": ("delta_net",)},
        {"mixer_heads": 3, "mixers": ("mamba2",)},
        {"expert_dim": 8},
        {"expert_layers": (0, 1), "experts": 2},
        {"balancing": -1, "experts": 2},
        {"mlp_gated": False, "experts": 2, "swiglu_limit": 1.0},
    ],
    ids=str,
)
def test_bad_options_are_named(fields):
    with pytest.raises(InputError, match=f"{next(iter(fields))} must be"):
        small_model(**fields)


def check_real_checkpoint(hub_name, dtype, atol):
    text = "def mean(values):\n    return sum(values) / len(values)\n\nThe capital of France is Paris."
    ids = zoo.load_tokenizer(hub_name).encode(text)
    assert ids == transformers.AutoTokenizer.from_pretrained(hub_name).encode(text)
    (model, params), tokens = zoo.load(hub_name, dtype=dtype), torch.tensor([ids])
    oracle = transformers.AutoModelForCausalLM.from_pretrained(hub_name, dtype=dtype)
    with torch.no_grad():
        assert_close(model(params, tokens), oracle(tokens).logits, rtol=0, atol=atol)


@pytest.mark.parametrize("hub_name", ["openai-community/gpt2", "distilbert/distilgpt2"])
@pytest.mark.quick("distilbert/distilgpt2")
def test_real_gpt2(hub_name):
    with pytest.warns(UserWarning, match="attn_pdrop=0.1.*no dropout"):
        check_real_checkpoint(hub_name, torch.float32, atol=1e-3)


def test_real_pythia():
    # Its logits are near 1,000, and in float32 transformers itself is 1e-2 from its float64 result.
    check_real_checkpoint("EleutherAI/pythia-70m", torch.float64, atol=1e-4)
