import pytest
import tokenizers
import torch
from torch.testing import assert_close

import layers
import parallel
import zoo
from tests.zoo.small import Mixer, decoded, small_model, watch_logits
from zoo._cli.main import run
from zoo._generation import session
from zoo._generation.sampling import Sampling
from zoo._generation.stops import Stops

PROMPTS = [[3, 1, 4, 1, 5], [9], [2, 6], [7]]


class Masked(Mixer):
    """Masks that depend on where a token is, and every option of the scores."""

    def forward(self, tokens, context):
        x = self.embed(tokens)
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 4)).unbind(-3)
        every_other = layers.mask_from_fn(lambda b, h, i, j: (j % 2 == h) & (i != 6))
        out = context.attend(q, k, v, layers.chunked(4), softcap=0.5, sinks=self.head.bias[:2])
        out = out + context.attend(q, k[..., :1, :], v[..., :1, :], layers.sliding_window(2) | every_other, alibi=True)
        return self.head(x + (out + context.attend(q, k, v, every_other)).flatten(-2))


def without_cache(model, params, ids, count):
    ids, logits = torch.tensor(ids), []
    for _ in range(count):
        logits.append(model(params, ids)[-1])
        ids = torch.cat([ids, logits[-1].argmax()[None]])
    return ids, torch.stack(logits)


@pytest.mark.parametrize("compile", [False, "trace"])
@pytest.mark.parametrize("own", [None, Mixer, Masked])
def test_cached_decoding_equals_the_full_forward(own, compile, monkeypatch):
    seen = watch_logits(monkeypatch)
    monkeypatch.setattr(session, "_SHORTEST_CACHE", 8)  # so that the cache grows twice
    model, params = small_model(layers=3, windows=(3, None))
    if own:
        model, params = zoo.Model(module := own()), layers.init(module, dtype=torch.float64)
    before = getattr(session._decode_step(compile), "compiles", 0)
    for _ in range(2):
        seen.clear()
        rows = zoo.generate(model, params, PROMPTS, 10, compile=compile)
    for number, prompt in enumerate(PROMPTS):
        assert_close((rows[number], torch.stack(seen)[:, number]), without_cache(model, params, prompt, 10))
    assert getattr(session._decode_step(compile), "compiles", 2) - before == 2


def test_a_window_bounds_its_cache_and_steps_write_in_place():
    model, params = small_model(windows=(3, None))
    run = decoded(model, params, torch.arange(20)[None], 20)[1]
    rings = [block[0].ring for block in run.pools.entries()]
    before = [ring.clone() for ring in rings]
    run.advance()
    assert [ring.shape[3] for ring in rings] == [2, 128]
    assert [(new != old).any(-1)[0, 0, 0].nonzero().item() for new, old in zip(rings, before, strict=True)] == [0, 20]


def test_rows_stop_at_a_stop_token():
    (model, params), prompt = small_model(), torch.tensor([[3, 1], [4, 1]])
    free = zoo.generate(model, params, prompt, 12, compile=False).tolist()
    stop = [free[0][3], free[1][6]]
    ends = [next(i for i in range(2, 14) if row[i] in stop) for row in free]
    cut = [row[: end + 1] for row, end in zip(free, ends, strict=True)]
    assert [row.tolist() for row in zoo.generate(model, params, list(prompt), 12, stop=stop, compile=False)] == cut
    filled = [row + row[-1:] * (14 - len(row)) for row in cut]
    assert zoo.generate(model, params, prompt, 12, stop=stop, compile=False).tolist() == filled
    assert zoo.generate(model, params, prompt, 12, stop=torch.tensor(stop), compile=False).tolist() == filled
    assert zoo.generate(model, params, [prompt[0]], 12, stop=free[0][2], compile=False)[0].tolist() == free[0][:3]
    assert zoo.generate(model, params, prompt, 0).tolist() == prompt.tolist()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1.0, "top_k": 3}, [0, 4, 2, 3]),
        ({"temperature": 1.0, "top_p": 0.6}, [0, 4, 0, 3]),
        ({"temperature": 1.0, "min_p": 0.6}, [0, 4, 0, 3]),
        ({"temperature": 1.0, "top_k": 2, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(options, weights):
    logits = torch.tensor([1.0, 4, 2, 3]).log().expand(40_000, 4)
    noise = torch.empty(40_000, options.get("top_k", 4)).exponential_(generator=torch.Generator().manual_seed(0))
    counts = Sampling(**options).choose(logits, noise).bincount(minlength=4)
    assert_close(counts / 40_000, torch.tensor(weights) / sum(weights), rtol=0.1, atol=0)


def test_the_seed_alone_decides_a_sample():
    (model, params), before = small_model(), torch.get_rng_state()
    a, b, c = (zoo.generate(model, params, [[1]], 20, temperature=1.0, seed=s, compile=False)[0] for s in (1, 1, 2))
    assert a.equal(b) and not a.equal(c) and torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("text", {}, "token ids"),
        (["text"], {}, "token ids"),
        ([[1]], {"stop": ["."]}, "stop must be"),
        ([[1]], {"seed": None}, "seed must be"),
        ([[1]], {"top_k": 2.5}, "top_k must be"),
        ([[1], []], {}, "at least one id"),
        ([[1]], {"top_k": 5}, "Give a temperature"),
        ([[1]], {"min_p": 0.1}, "Give a temperature"),
        ([[1]], {"samples": 2}, "Give a temperature"),
        ([[1]], {"samples": 0}, "samples must be"),
        ([[1]], {"min_p": 2, "temperature": 1.0}, "min_p must be"),
        ([[1]], {"repetition_penalty": 0}, "repetition_penalty must be"),
        ([[1]], {"stop": "", "tokenizer": zoo.Tokenizer.bytes()}, "stop must be"),
        ([[1]], {"stop": ".", "tokenizer": "gpt2"}, "must be a zoo.Tokenizer"),
        ([[1]], {"cache": True}, "zoo.Cache"),
        ([[1]], {"cache_bytes": 1e9}, "cache_bytes must be"),
        ([[1]], {"cache_bytes": 1000}, "One row of 20 tokens takes 32,768 bytes"),
        ([[1]], {"mesh": parallel.Mesh.simulated(experts=2)}, "would idle"),
    ],
)
def test_bad_input_is_named(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        zoo.generate(*small_model(), prompt, **options)


def test_learned_positions_are_used_to_the_last_and_no_further():
    model, params = small_model(learned_positions=True, rope=None, max_length=6)
    assert len(zoo.generate(model, params, [[1, 2]], 5, compile=False)[0]) == 7
    with pytest.raises(ValueError, match="Ask for at most 5"):
        zoo.generate(model, params, [[1, 2]], 6)


@pytest.mark.parametrize(("experts", "captures"), [(0, 1), (3, 0)])
def test_a_step_that_waits_for_the_device_is_not_captured(experts, captures, monkeypatch):
    captured = []
    monkeypatch.setattr(session, "captured", lambda f, device: captured.append(f) or f)
    run = decoded(*small_model(experts=experts), torch.arange(3)[None], 3)[1]
    run._replays = True  # as on a GPU
    for _ in range(3):
        run.advance()
    assert len(captured) == captures


def test_the_command_prints_what_transformers_generates(capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, prompt = "HuggingFaceTB/SmolLM2-135M", "The capital of France is"
    tokenizer, oracle = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    expected = oracle.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12, do_sample=False)
    run("generate", ["--model", name, "--prompt", prompt, "--max-new-tokens", "12", "--no-compile", "--device", "cpu"])
    assert capsys.readouterr().out == tokenizer.decode(expected[0]) + "\n"


def test_a_seed_past_64_bits_and_weights_that_are_not_finite_are_refused():
    model = zoo.Model(zoo.preset("tiny", layers=1))
    params = model.init()
    with pytest.raises(ValueError, match="limit of 64 bits"):
        zoo.generate(model, params, [[1]], seed=2**64, compile=False)
    params["norm.weight"][0] = torch.nan
    with pytest.raises(ValueError, match="logits are NaN"):
        zoo.generate(model, params, [[1]], compile=False)


def test_no_token_is_drawn_from_logits_that_overflow():
    model, params = small_model(tie_embeddings=False)
    narrow = {name: x.float() for name, x in params.items()}
    assert_close(*(zoo.generate(model, narrow, PROMPTS, 3, temperature=x, compile=False) for x in (1e-40, 0)))
    narrow = {name: x.half() for name, x in params.items()}
    narrow["head.weight"] *= 6e4
    assert model(narrow, torch.tensor([1]))[-1].max() == torch.inf
    with pytest.raises(ValueError, match="logits are NaN or infinite"):
        zoo.generate(model, narrow, [[1]], 1, temperature=1.0, compile=False)


@pytest.mark.parametrize("options", [{}, {"top_k": 7}, {"top_p": 0.8}], ids=str)
def test_a_seed_gives_the_samples_of_torchs_multinomial(options):
    """As it did in the first release."""
    (model, params), generator = small_model(), torch.Generator().manual_seed(-5)
    rows = list(map(torch.tensor, PROMPTS))
    for _ in range(8):
        logits, ids = torch.stack([model(params, row)[-1] for row in rows]), torch.arange(31).expand(4, 31)
        logits, ids = logits.topk(options.get("top_k", 31)) if options else (logits, ids)
        p = (logits / 1.5).softmax(-1)
        drawn = torch.multinomial(p * (p.cumsum(-1) - p < options.get("top_p", 2)), 1, generator=generator)
        rows = [torch.cat(pair) for pair in zip(rows, ids.gather(1, drawn), strict=True)]
    assert_close(zoo.generate(model, params, PROMPTS, 8, temperature=1.5, seed=-5, compile=False, **options), rows)


@pytest.mark.parametrize("options", [{"min_p": 0.2}, {"min_p": 0.1, "top_k": 9, "top_p": 0.9}], ids=str)
def test_min_p_and_the_penalty_leave_transformers_distribution(options):
    import transformers as t

    logits, ids = torch.randn(1, 31, generator=torch.Generator().manual_seed(1)), torch.arange(0, 31, 2)[None]
    steps = [t.RepetitionPenaltyLogitsProcessor(1.7), t.TemperatureLogitsWarper(0.7)]
    steps += [t.TopKLogitsWarper(options.get("top_k", 31)), t.TopPLogitsWarper(options.get("top_p", 1.0))]
    want = t.LogitsProcessorList([*steps, t.MinPLogitsWarper(options["min_p"])])(ids, logits).softmax(-1)[0]
    sampling = Sampling(0.7, repetition_penalty=1.7, **options)
    noise = torch.empty(50_000, sampling.candidates(31)).exponential_(generator=torch.Generator().manual_seed(0))
    got = sampling.choose(logits.expand(50_000, 31), noise, torch.arange(31) % 2 == 0).bincount(minlength=31) / 50_000
    assert_close(got, want, rtol=0.1, atol=0)


@pytest.mark.slow
def test_the_penalty_and_stop_strings_give_transformers_text(capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer, StopStringCriteria

    name, prompt = "HuggingFaceTB/SmolLM2-135M", "one one one two"
    theirs, oracle = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    ids, tokenizer = theirs(prompt, return_tensors="pt"), zoo.load_tokenizer(name)
    free = oracle.generate(**ids, max_new_tokens=8, do_sample=False, repetition_penalty=1.6)[0]
    flags = "--max-new-tokens 8 --no-compile --device cpu --repetition-penalty 1.6"
    run("generate", ["--model", name, "--prompt", prompt, *flags.split()])
    assert capsys.readouterr().out == theirs.decode(free) + "\n"

    row, stops = theirs("The tide turns at 06:10, très tôt.\n\nThe end").input_ids, ["e ti", "urn", ":1", "\n\nT"]
    criteria, ours = StopStringCriteria(theirs, stops), Stops((), stops, tokenizer)
    want = [bool(criteria(torch.tensor([row[:n]]), None)) for n in range(2, len(row) + 1)]
    assert [ours(row[:n], 1) for n in range(2, len(row) + 1)] == want and sum(want) == 4


def test_a_row_ends_with_the_token_that_completes_a_text():
    (model, params), tokenizer = small_model(), zoo.Tokenizer.bytes()
    free = zoo.generate(model, params, [[3, 1]], 12, compile=False)[0].tolist()
    for first, last in (1, 3), (5, 8):  # the first begins in the prompt
        text = tokenizer.decode(free[first:last])
        end = tokenizer.decode(free).index(text, 1) + len(text)
        (row,) = zoo.generate(model, params, [[3, 1]], 12, stop=text, tokenizer=tokenizer, compile=False)
        assert row.tolist() == free[:end]
    accent = Stops((), ["é"], tokenizer)
    assert [accent(list("aéb".encode())[:n], 1) for n in (2, 3, 4)] == [False, True, False]


@pytest.mark.parametrize("patched", [False, True])
def test_longrope_reads_a_row_again_when_it_outgrows_the_original_context(patched):
    rope = layers.Rope(scaling="longrope", factor=4.0, original_length=16, short_factor=(1, 1), long_factor=(3, 9))
    model, params = small_model(rope=rope)
    model = zoo.patch(model, {"blocks.0": lambda x, context: x * 2}) if patched else model
    prompts = [list(range(12)), list(range(5, 17 if patched else 21))]
    rows, logprobs = zoo.generate(model, params, prompts, 12, return_logprobs=True, compile=False)
    for prompt, row, found in zip(prompts, rows, logprobs, strict=True):
        ids, logits = without_cache(model, params, prompt, 12)
        assert_close((row, found), (ids, logits.log_softmax(-1).amax(-1)))


@pytest.mark.filterwarnings("error")
def test_a_prompt_beyond_the_context_gets_a_warning():
    model, params = small_model(max_length=8)
    zoo.generate(model, params, [[1] * 8], 3, compile=False)
    with pytest.warns(UserWarning, match="9 tokens is beyond this model's context of 8"):
        zoo.generate(model, params, [[1] * 9], 1, compile=False)


@pytest.mark.parametrize(
    ("prompt", "new", "stop"), [("a", "a龘龘\n", "\n"), ("a\n", "😀a\n", "\n"), ("a", "😀龘龘é", "龘é")]
)
def test_a_stop_text_is_found_among_fallback_bytes(prompt, new, stop):
    """Llama 2's decoder gives up a whole run of bytes if one character in it is cut."""
    vocabulary = {f"<0x{n:02X}>": n for n in range(256)} | {"a": 256, "<|endoftext|>": 257}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = tokenizers.decoders.ByteFallback()
    tokenizer = zoo.Tokenizer({"tokenizer.json": backend.to_str().encode()}, "a test")
    stops, start = Stops((), [stop], tokenizer), len(backend.encode(prompt))
    row = backend.encode(prompt + new).ids
    assert [n for n in range(start + 1, len(row) + 1) if stops(row[:n], start)] == [len(row)]
