"""Classifiers on disk, judged by transformers, peft and TRL."""

import contextlib
import copy
import json

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors import safe_open
from torch.func import grad
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification as AutoClassifier
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSES

import zoo
from tests.zoo.published import VISION, with_vision
from tests.zoo.small import raw_gradient
from tests.zoo.test_families import CASES, gradient_of
from tests.zoo.test_pretrained import EXACT, SIZES, TOKENS, write
from zoo._errors import InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PAD = 7
REAL = torch.arange(24) < torch.tensor([[24], [15]])
# The first document ends with the padding token, as one does whose model pads with its end-of-text token.
PADDED = torch.where(REAL & (torch.arange(24) < 23), TOKENS, PAD)
PACKED = zoo.Batch.from_tokens(PADDED[REAL], REAL.nonzero()[:, 0])
# transformers scales a dynamic RoPE by the padded length, so there its scores depend on the batch.
NAMES = [name for name in CASES if name != "llama-dynamic"]
QUICK = "gemma2", "granite"


def ours(model, params):
    return zoo.scores(model, params, PACKED)[:2]


def theirs(oracle):
    return oracle(input_ids=PADDED, attention_mask=REAL.long(), use_cache=False).logits


def agree(oracle, model, params):
    assert_close(ours(model, params), theirs(oracle), rtol=0, atol=1e-4)


def read(folder):
    oracle, report = AutoClassifier.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    assert not any(report.values())
    assert oracle.config.architectures == [type(oracle).__name__]
    return oracle


def keys_of(folder, file="config.json"):
    return json.loads((folder / file).read_text())


def language_model(name, folder):
    keys = copy.deepcopy(CASES[name]) | dict(bos_token_id=None, eos_token_id=None, pad_token_id=PAD)
    return write(folder, transformers.AutoConfig.for_model(name.partition("-")[0], **keys))


def warning_unless_it_has_a_class(kind):
    return contextlib.nullcontext() if kind in CLASSES else pytest.warns(match=f'no sequence classifier for "{kind}"')


def as_if_trained(params):
    return {name: torch.randn_like(x) / 8 if "lora_b" in name or "score" in name else x for name, x in params.items()}


@pytest.mark.quick(*QUICK)
@pytest.mark.parametrize("name", NAMES)
def test_scores_and_gradients_equal_transformers(name, tmp_path):
    body = language_model(name, tmp_path / "base").base_model
    model, params = zoo.load(tmp_path / "base", labels=3)
    assert_close(params["score.weight"], model.init()["score.weight"], **EXACT)
    params = as_if_trained(params)
    with warning_unless_it_has_a_class(model.config.family):
        zoo.save(model, params, tmp_path / "saved")
    again = zoo.load(tmp_path / "saved")
    assert again[0].config == model.config
    assert_close(again[1], params, **EXACT)
    assert_close(ours(*again), ours(model, params), **EXACT)

    grads = grad(lambda params: ours(model, params).sin().sum())(params)
    if model.config.family in CLASSES:
        agree(oracle := read(tmp_path / "saved"), model, params)
        expected = gradient_of(oracle, lambda oracle: theirs(oracle).sin().sum(), tmp_path / "gradient")
    else:  # the same head on transformers' body

        def by_hand(body):
            return body(PADDED, use_cache=False).last_hidden_state[[0, 1], [22, 14]] @ params["score.weight"].T

        assert_close(ours(model, params), by_hand(body), rtol=0, atol=1e-4)
        oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", attn_implementation="eager")

        def loss(oracle):  # the language head gets a gradient of zero
            return by_hand(oracle.base_model).sin().sum() + 0 * sum(p.sum() for p in oracle.parameters())

        expected = gradient_of(oracle, loss, tmp_path / "gradient")
        expected = {key: expected[key] for key in grads if key != "score.weight"}
    for key in {"embed.weight", "layer_embed.table.weight"} & grads.keys():  # transformers gives this row none
        grads[key][PAD] = expected[key][PAD]
    assert_close({key: grads[key] for key in expected}, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.quick(*QUICK)
@pytest.mark.parametrize("name", NAMES)
def test_adapters_go_to_peft_and_come_from_it(name, tmp_path):
    language_model(name, tmp_path / "base")
    base = zoo.load(tmp_path / "base", labels=3)
    model, params = zoo.lora.add(*base, rank=2)
    params = as_if_trained(params)
    with warning_unless_it_has_a_class(model.config.family):
        zoo.lora.save(model, params, tmp_path / "ours")
    assert_close(ours(*zoo.lora.load(*base, tmp_path / "ours")), ours(model, params), rtol=0, atol=1e-5)
    assert_close(ours(*zoo.lora.merge(model, params)), ours(model, params), rtol=0, atol=1e-4)
    if model.config.family not in CLASSES:
        return

    def start():
        return AutoClassifier.from_pretrained(tmp_path / "base", num_labels=3, attn_implementation="eager")

    oracle = peft.PeftModel.from_pretrained(start(), tmp_path / "ours", is_trainable=True).eval()
    assert type(oracle) is peft.PeftModelForSequenceClassification
    agree(oracle, model, params)

    stored = keys_of(tmp_path / "ours", "adapter_config.json")
    settings = peft.LoraConfig(
        task_type="SEQ_CLS",
        r=2,
        init_lora_weights=False,
        **{key: stored[key] for key in ("target_modules", "fan_in_fan_out")},
    )
    oracle = peft.get_peft_model(start(), settings).eval()
    oracle.save_pretrained(tmp_path / "theirs")
    model, params = zoo.lora.load(*base, tmp_path / "theirs")
    agree(oracle, model, params)
    theirs(oracle).sin().sum().backward()
    for p in (p for p in oracle.parameters() if p.requires_grad):
        p.data = p.grad
    oracle.save_pretrained(tmp_path / "gradient")
    expected = zoo.lora.load(*base, tmp_path / "gradient")[1]
    grads = grad(lambda params: ours(model, params).sin().sum())(params)
    for key in (key for key in params if key.endswith(("lora_b", "score.weight"))):  # fused layers share a lora_a
        assert_close(grads[key], expected[key], rtol=1e-4, atol=1e-4)


@pytest.mark.quick("gemma3")
@pytest.mark.parametrize("name", VISION)
def test_a_model_with_vision_keeps_it(name, tmp_path):
    with_vision(name, {"pad_token_id": PAD}).save_pretrained(tmp_path / "base")
    base = zoo.load(tmp_path / "base", labels=3)
    adapted, params = zoo.lora.add(*base, rank=2)
    params, kind = as_if_trained(params), VISION[name][0]
    model, merged = zoo.lora.merge(adapted, params)
    with warning_unless_it_has_a_class(kind):
        zoo.save(model, merged, tmp_path / "saved")
    with warning_unless_it_has_a_class(kind):
        zoo.lora.save(adapted, params, tmp_path / "adapter")
    assert_close(ours(*zoo.load(tmp_path / "saved")), ours(model, merged), **EXACT)
    assert_close(ours(*zoo.lora.load(*base, tmp_path / "adapter")), ours(adapted, params))
    if kind in CLASSES:
        agree(oracle := read(tmp_path / "saved"), model, merged)
        oracle.save_pretrained(tmp_path / "theirs")
        agree(oracle, *zoo.load(tmp_path / "theirs"))
        start = AutoClassifier.from_pretrained(tmp_path / "base", num_labels=3)
        agree(peft.PeftModel.from_pretrained(start, tmp_path / "adapter"), adapted, params)
    if model.config.family in CLASSES:
        zoo.save(model, merged, tmp_path / "text", carry=False)
        agree(read(tmp_path / "text"), model, merged)


@pytest.mark.parametrize("names", [None, ["bad", "fair", "good"]], ids=["unnamed", "named"])
def test_a_published_classifier_keeps_its_labels(names, tmp_path):
    own = dict(id2label=dict(enumerate(names)), problem_type="multi_label_classification") if names else {}
    config = transformers.LlamaConfig(**SIZES, pad_token_id=PAD, initializer_range=0.2, **own)
    (oracle := AutoClassifier.from_config(config).eval()).save_pretrained(tmp_path / "theirs")
    model, params = zoo.load(tmp_path / "theirs")
    agree(oracle, model, params)
    assert_close(zoo.load(tmp_path / "theirs", labels=config.num_labels)[1], params, **EXACT)
    zoo.save(model, params, tmp_path / "ours")
    saved = read(tmp_path / "ours").config
    assert (saved.id2label, saved.problem_type, saved.pad_token_id) == (config.id2label, config.problem_type, PAD)
    assert saved.label2id == {name: n for n, name in config.id2label.items()}
    assert keys_of(tmp_path / "ours")["funczoo_format"] == 2
    with pytest.raises(InputError, match=f"a classifier already, with labels={config.num_labels}, not 5"):
        zoo.load(tmp_path / "theirs", labels=5)
    model.config.extras["id2label"] = {0: "only"}
    with pytest.raises(InputError, match="id2label"):
        zoo.save(model, params, tmp_path / "ours")
    agree(read(tmp_path / "ours"), model, params)


def test_a_language_model_that_names_the_class_of_a_classifier_is_a_language_model(tmp_path):
    write(tmp_path)
    keys = keys_of(tmp_path) | {"architectures": ["LlamaForSequenceClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    assert zoo.load(tmp_path)[0].config.labels is None


@pytest.fixture
def tiny(tmp_path):
    """The folder of a language model whose tokenizer has no padding token."""
    model = zoo.Model(zoo.preset("tiny", dim=16, layers=1, head_dim=4, mlp_dim=24, init_std=0.3))
    zoo.save(model, model.init(), tmp_path / "tiny", tokenizer=zoo.Tokenizer.bytes())
    return tmp_path / "tiny"


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_saved_tokenizer_pads_as_the_saved_model_expects(tiny, side, tmp_path):
    (model, params), tokenizer = zoo.load(tiny, labels=2), zoo.load_tokenizer(tiny)
    assert model.config.extras["pad_token_id"] == tokenizer.eos_id
    zoo.save(model, params, tmp_path / "saved", tokenizer=tokenizer)
    texts = ["a longer text", "short"]
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")(
        texts, padding=True, padding_side=side, return_tensors="pt"
    )
    each = [zoo.scores(model, params, zoo.Batch.from_tokens(torch.tensor(tokenizer.encode(x))))[0] for x in texts]
    assert_close(torch.stack(each), read(tmp_path / "saved")(**inputs).logits)
    assert zoo.load_tokenizer(tmp_path / "saved").encode(texts[0]) == tokenizer.encode(texts[0])


def test_a_classifier_without_a_padding_token_is_saved_with_a_warning(tmp_path):
    model = zoo.Model(zoo.preset("tiny", layers=1, labels=1))
    with pytest.warns(match="no pad_token_id"):
        zoo.save(model, params := model.init(), tmp_path)
    assert_close(read(tmp_path)(TOKENS[:1]).logits, zoo.scores(model, params, zoo.Batch.from_tokens(TOKENS[0]))[:1])


def test_an_adapter_records_its_head_and_needs_a_classifier(tiny, tmp_path):
    model, params = zoo.lora.add(*zoo.load(tiny, labels=2), targets="*")
    model.config.extras.update(id2label={0: "no", 1: "yes"}, pad_token_id=PAD)
    params = as_if_trained(params) | {"embed.weight": params["embed.weight"] * 2}
    zoo.lora.save(model, params, folder := tmp_path / "adapter")
    with safe_open(folder / "adapter_model.safetensors", "pt") as file:
        assert file.metadata()["funczoo_format"] == "3"
    loaded = zoo.lora.load(*zoo.load(tiny, labels=2), folder)
    assert loaded[0].config.extras["id2label"] == {"0": "no", "1": "yes"}
    assert_close(ours(*loaded), ours(model, params))
    agree(peft.PeftModel.from_pretrained(AutoClassifier.from_pretrained(tiny, pad_token_id=PAD), folder), model, params)
    for labels in (None, 1):
        with pytest.raises(InputError, match=r"adapter of a classifier.*labels=2\)"):
            zoo.lora.load(*zoo.load(tiny, labels=labels), folder)


def test_a_head_that_stayed_frozen_is_saved_with_a_warning(tiny, tmp_path):
    model, first = zoo.lora.add(*zoo.load(tiny, labels=1))
    params = as_if_trained(first) | {"score.weight": first["score.weight"]}
    with pytest.warns(match=r"head was not.*!score\.\*"):
        zoo.lora.save(model, params, tmp_path / "adapter")
    zoo.lora.save(model, params, tmp_path / "adapter", also=[])
    base, other = zoo.load(tiny, labels=1)
    assert_close(zoo.lora.load(base, as_if_trained(other), tmp_path / "adapter")[1], params)


def test_a_classifier_starts_from_a_language_models_adapters(tiny, tmp_path):
    model, params = zoo.lora.add(*zoo.load(tiny))
    zoo.lora.save(model, params := as_if_trained(params), tmp_path / "adapter")
    classifier, own = zoo.lora.load(*zoo.load(tiny, labels=1), tmp_path / "adapter")
    assert_close(classifier.hidden(own, TOKENS), model.hidden(params, TOKENS))


@pytest.mark.slow
def test_the_head_stays_dense_beside_4_bits_and_new_tokens(tmp_path):
    plain = zoo.Model(zoo.preset("tiny", layers=1, tie_embeddings=False))
    zoo.save(plain, plain.init(), tmp_path / "base", tokenizer=(tokenizer := zoo.Tokenizer.bytes()))
    base = zoo.load(tmp_path / "base", labels=64, quantize="nf4")
    assert_close(base[1]["score.weight"], base[0].init()["score.weight"], **EXACT)
    model, params = zoo.lora.add(*zoo.add_tokens(*base, tokenizer, ["<end>"])[:2], targets="*")
    assert [name for name in params if not name.startswith("blocks.")] == [
        "embed.weight",
        "norm.weight",
        "score.weight",
    ]
    zoo.lora.save(model, params := as_if_trained(params), tmp_path / "adapter")
    loaded = zoo.lora.load(*base, tmp_path / "adapter")
    assert loaded[0].config.vocab_size == 258
    assert_close(ours(*loaded), ours(model, params))


def test_a_family_of_the_users_own(tmp_path):
    zoo.add_family("mine", architecture="MineForCausalLM", weights={"head": "out"})
    plain = zoo.Model(zoo.preset("tiny", layers=1, family="mine", tie_embeddings=False, extras={"pad_token_id": PAD}))
    zoo.save(plain, plain.init(), tmp_path)
    zoo.save(*(classifier := zoo.load(tmp_path, labels=2)), tmp_path)
    assert keys_of(tmp_path)["architectures"] == ["MineForSequenceClassification"]
    assert_close(zoo.load(tmp_path)[1], classifier[1], **EXACT)


@pytest.mark.slow
@pytest.mark.filterwarnings("default::UserWarning")
def test_the_reward_loss_and_its_gradient_equal_trls(tiny, tmp_path):
    import datasets
    import trl

    (model, params), tokenizer = zoo.load(tiny, labels=1), zoo.load_tokenizer(tiny)
    zoo.save(model, params, tmp_path / "start", tokenizer=tokenizer)
    texts = [("2 + 2 is 4", "2 + 2 is five"), ("Yes.", "No"), ("The sky is blue", "The sky")]
    pairs = [[[*tokenizer.encode(text), tokenizer.eos_id] for text in pair] for pair in texts]
    trainer = trl.RewardTrainer(
        str(tmp_path / "start"),
        trl.RewardConfig(tmp_path / "trl", use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False),
        train_dataset=datasets.Dataset.from_list([{"chosen_ids": a, "rejected_ids": b} for a, b in pairs]),
    )
    inputs = trainer.data_collator(list(trainer.train_dataset))

    def bradley_terry(model, params, batch, *, mesh, seed):
        chosen, rejected = zoo.scores(model, params, batch, mesh)[:, :2, 0].unbind(1)
        return -F.logsigmoid(chosen - rejected).sum(), len(chosen), {}

    tokens, segments = torch.zeros(3, 32, dtype=torch.long), torch.full((3, 32), -1)
    for row, (a, b) in enumerate(pairs):
        tokens[row, : len(a + b)], segments[row, : len(a + b)] = torch.tensor([a + b, [0] * len(a) + [1] * len(b)])
    grads, metrics = raw_gradient(model, params, zoo.Batch.from_tokens(tokens, segments), loss=bradley_terry)
    assert_close(metrics["loss"], trainer.compute_loss(trainer.model, dict(inputs)))
    expected = gradient_of(trainer.model, lambda x: trainer.compute_loss(x, dict(inputs)), tmp_path / "gradient")
    assert_close(grads, expected, rtol=1e-4, atol=1e-5)
