"""Weights in 4 bits, against dense float64 weights that bitsandbytes' own interface has rounded."""

import sys

import bitsandbytes.functional as bnb
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.func import grad, jvp, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import parallel
import zoo
from layers._core import nf4
from tests.ranks import run_ranks
from tests.zoo.small import small_model
from tests.zoo.test_families import BATCH, CASES, case, cases  # noqa: F401 (fixtures)
from tests.zoo.test_pretrained import SIZES, TOKENS, write
from zoo._errors import InputError
from zoo._models.frozen import narrow_dtypes

ONLY_ADAPTERS = "*", "!*.lora_?"


def rounded(weight):
    padded = F.pad(weight.float(), (0, -weight.shape[-1] % 64))
    codes, state = bnb.quantize_4bit(padded.flatten(0, -2), blocksize=64, quant_type="nf4")
    return bnb.dequantize_4bit(codes, state).view(padded.shape)[..., : weight.shape[-1]].to(weight.dtype)


def with_adapters(model, dense, packed, **options):
    """The model, its frozen weights in both forms, and adapters that are not zero."""
    model, params = zoo.lora.add(model, dense, rank=2, **options)
    torch.manual_seed(0)
    adapters = {name: torch.randn_like(x) / 8 for name, x in params.items() if "lora" in name}
    return model, dense | {name: rounded(dense[name]) for name in packed}, dense | packed, adapters


def small(**changes):
    model, dense = small_model(**changes)
    names = [name for name, x in narrow_dtypes(model._module, dense, "nf4").items() if x == torch.uint8]
    targets = ["blocks.*", "*.experts.*"] if changes.get("experts") else None
    return with_adapters(model, dense, {name: nf4.quantize(dense[name]) for name in names}, targets=targets)


def stepped(model, params, mesh=None, **options):
    optimizer = zoo.optim.sgd(1.0)
    state = zoo.TrainState.create(params, optimizer, mesh=mesh, freeze=ONLY_ADAPTERS)
    state, _ = zoo.train_step(model, optimizer, mesh, **options)(state, tokens_below(model.config.vocab_size))
    return {name: x for name, x in parallel.gather(state.params).items() if "lora" in name}


def tokens_below(size):
    return zoo.Batch.from_tokens(BATCH.tokens % size, BATCH.segments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(3, 128), (5, 70), (1, 1), (2, 3, 64)])
def test_the_values_are_those_of_bitsandbytes(shape, dtype, monkeypatch):
    monkeypatch.setattr(nf4, "_CHUNK", 150)
    weight = torch.randn(shape).mT.contiguous().mT
    weight[..., 0, :64] = 0
    packed = nf4.quantize(weight)
    assert packed.shape[-1] == 36 * -(-shape[-1] // 64)
    assert_close(nf4.as_dense(packed, shape[-1], dtype), rounded(weight).to(dtype), rtol=0, atol=0)


@pytest.mark.quick("gpt2", "gpt_oss", "deepseek_v3", "qwen3_5_text")
@pytest.mark.parametrize("name", CASES)
def test_each_family_loads_in_4_bits_trains_adapters_and_decodes(case):  # noqa: F811
    packed = {name: x for name, x in zoo.load(case.folder, quantize="nf4")[1].items() if x.dtype == torch.uint8}
    matrices = {name for name, x in case.params.items() if name.startswith("blocks.") and x.dim() > 1}
    assert all(
        any(word in name for word in ("router", "conv", "bias", "shared_gate")) for name in matrices - set(packed)
    )
    model, dense, lean, adapters = with_adapters(case.model, case.wide, packed)
    got, want = (grad(lambda x, base=base: zoo.loss(model, base | x, BATCH))(adapters) for base in (lean, dense))
    assert_close(got, want)
    for each, more in (model, adapters), (case.model, {}):
        got, want = (zoo.generate(each, base | more, TOKENS[:, :5], 4, compile=False) for base in (lean, dense))
        assert got.equal(want)


@pytest.mark.parametrize("changes", [{"attention_bias": True}, {"experts": 3}], ids=["dense", "experts"])
def test_the_transforms_give_the_dense_results(changes):
    model, dense, lean, adapters = small(layers=1, **changes)

    def results(base):
        def f(adapters, batch=BATCH):
            return zoo.loss(model, base | adapters, batch)

        def along(x):
            return jvp(f, (x,), (adapters,))[1]

        per_example = vmap(grad(f), in_dims=(None, 0))(adapters, BATCH)
        return (
            per_example,
            jvp(grad(f), (adapters,), (adapters,)),
            grad(along)(adapters),
            jvp(along, (adapters,), (adapters,)),
        )

    assert_close(results(lean), results(dense))
    both = {name: torch.stack([x, x.flip(-2) if x.dtype == torch.uint8 else x]) for name, x in lean.items()}
    flipped = {name: x.flip(-2) if lean[name].dtype == torch.uint8 else x for name, x in dense.items()}
    want = torch.stack([zoo.loss(model, base | adapters, BATCH) for base in (dense, flipped)])
    assert_close(vmap(lambda base: zoo.loss(model, base | adapters, BATCH))(both), want)


@pytest.mark.quick("trace-none-dense", "trace-full-experts")
@pytest.mark.parametrize("changes", [{}, {"experts": 3}], ids=["dense", "experts"])
@pytest.mark.parametrize("remat", ["none", "full"])
@pytest.mark.parametrize("compile", ["trace", True])
def test_a_compiled_step(changes, remat, compile):
    model, dense, lean, adapters = small(layers=1, **changes)
    want = stepped(model, dense | adapters, compile=False)
    assert_close(stepped(model, lean | adapters, compile=compile, remat=remat), want)


def on_two_ranks(folder):
    mesh = parallel.Mesh(seq=2)
    model, dense, lean, adapters = small()
    assert_close(
        stepped(model, lean | adapters, mesh, compile="trace"), stepped(model, dense | adapters, compile=False)
    )
    sharded, whole = (zoo.lora.add(*zoo.load(folder, quantize="nf4", mesh=each)) for each in (mesh, None))
    assert len(sharded[1]["blocks.0.mlp.up.weight"].to_local()) == 24
    assert_close(parallel.gather([sharded[1], zoo.lora.merge(*sharded)[1]]), [whole[1], zoo.lora.merge(*whole)[1]])


@pytest.mark.slow
def test_sharded(tmp_path):
    write(tmp_path)
    run_ranks(on_two_ranks, 2, tmp_path)


def test_no_dequantised_weight_waits_for_the_backward_pass():
    def peak(layers):
        model, _, lean, adapters = small(layers=layers, dim=256, mlp_dim=1024)
        f = parallel.jit(grad(lambda x, base: zoo.loss(model, base | x, BATCH)), compile="trace")
        return f.trace(adapters, lean).peak_bytes()

    assert peak(3) - peak(2) < 256 * 1024 * 8  # one matrix of the further block's three

    model, _, lean, adapters = small(layers=1)
    loss = zoo.loss(model, lean | {name: x.requires_grad_() for name, x in adapters.items()}, BATCH)
    nodes, saved = [loss.grad_fn], []
    for node in nodes:
        nodes += {after for after, _ in node.next_functions if after is not None and after not in nodes}
        saved += [getattr(node, name) for name in dir(node) if name.startswith(("_saved_", "saved_tensors"))]
    shapes = {(x.dtype == torch.uint8, *x.shape) for x in tree_leaves(saved) if isinstance(x, torch.Tensor)}
    assert (True, 24, 36) in shapes and not shapes & {(False, 24, 16), (False, 16, 24)}


def test_peft_on_transformers_4_bit_model_gives_our_logits(tmp_path):
    sizes = SIZES | {"hidden_size": 64, "intermediate_size": 128}
    write(tmp_path, transformers.LlamaConfig(**sizes))
    model, params = zoo.lora.add(*zoo.load(tmp_path, quantize="nf4"), rank=2)
    params = {name: torch.randn_like(x) / 8 if "lora_b" in name else x for name, x in params.items()}
    zoo.lora.save(model, params, tmp_path / "adapter")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map="cpu")
    # In training mode, bitsandbytes keeps to float32 on a CPU that has bfloat16 instructions.
    want = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").train()(TOKENS).logits
    again = zoo.lora.load(*zoo.load(tmp_path, quantize="nf4"), tmp_path / "adapter")
    for each, weights in (model, params), again, zoo.lora.merge(model, params):
        assert_close(each(weights, TOKENS), want, rtol=0, atol=1e-4)


def test_whole_weights_beside_the_adapters_load_and_save_on_a_4_bit_base(tmp_path):
    write(tmp_path)
    base, trained, named = zoo.load(tmp_path, quantize="nf4"), "blocks.1.mlp.up.weight", "blocks.0.mlp.up.weight"
    model, params = zoo.lora.add(*base, rank=2)
    params |= {trained: torch.randn(model.shapes[trained])}
    zoo.lora.save(model, params, tmp_path / "adapter", also=[trained, named])
    again, loaded = zoo.lora.load(*base, tmp_path / "adapter")
    assert loaded[trained].equal(params[trained]) and loaded[named].equal(rounded(zoo.load(tmp_path)[1][named]))
    assert_close(again(loaded, TOKENS), model(params, TOKENS))


@pytest.mark.parametrize("shape", [(), (3, 3), (2, 36)])
def test_a_users_own_bytes_among_the_parameters_are_left_alone(shape):
    def loss(model, params, batch, *, mesh, seed):
        return (params["w"] * batch).sum() * params["mask"].float().mean() / 255, 1, {}

    params, optimizer = {"w": torch.ones(2), "mask": torch.full(shape, 255, dtype=torch.uint8)}, zoo.optim.sgd(0.25)
    step = zoo.train_step(torch.nn.Identity(), optimizer, loss=loss, compile=False)
    state = zoo.train(step, zoo.TrainState.create(params, optimizer, freeze="mask"), [torch.ones(2)] * 2)
    assert state.params["w"].tolist() == [0.5, 0.5]


def test_what_4_bits_cannot_do_is_refused(tmp_path, monkeypatch):
    write(tmp_path)
    model, params = zoo.load(tmp_path, quantize="nf4")
    with pytest.raises(InputError, match=r"4 bits cannot be trained.*zoo\.lora\.add"):
        zoo.TrainState.create(params, zoo.optim.sgd(0.1))
    with pytest.raises(InputError, match=r"in 4 bits.*zoo\.lora\.save"):
        zoo.save(model, params, tmp_path / "saved")
    with pytest.raises(ValueError, match=r"4 bits.*float8"):
        model.with_options(precision="float8")(params, TOKENS)
    with pytest.raises(ValueError, match=r"4 bits.*embed\.weight"):
        model(params | {"embed.weight": nf4.quantize(params["embed.weight"])}, TOKENS)
    with pytest.raises(ValueError, match="wrong shape"):
        model({name: x.bfloat16() for name, x in params.items()}, TOKENS)
    with pytest.raises(InputError, match='quantize must be "nf4"'):
        zoo.load(tmp_path, quantize="int4")
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=r"pip install 'funczoo\[nf4\]'"):
        zoo.load(tmp_path, quantize="nf4")
