"""`zoo generate`: prompts, chats, conversations, and where the text stops."""

import dataclasses
import io
import itertools
import json
import os

import pytest
import torch
import transformers

import zoo
from tests.zoo.chats import INSTRUCT, TOOLS, system, user, with_template
from zoo._cli import generate
from zoo._cli.main import run
from zoo._generation.session import Session
from zoo._generation.stream import Token

TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
TOKENIZER = with_template(TEMPLATE)
END, SPARE = TOKENIZER.encode("<|end|>")[1], 299


def saved(folder, **extras):
    config = zoo.preset("tiny", layers=1, dim=16, heads=2, kv_heads=1, head_dim=8, mlp_dim=16, init_std=0.5)
    model = zoo.Model(dataclasses.replace(config, vocab_size=SPARE + 1, extras=extras))
    zoo.save(model, params := model.init(), folder, tokenizer=TOKENIZER)
    return model, params


@pytest.fixture
def say(tmp_path, capsys, monkeypatch):
    """Runs the command on the model in tmp_path, and gives what it printed."""
    saved(tmp_path / "model")

    def command(*flags, stdin=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        run("generate", ["--model", str(tmp_path / "model"), "--no-compile", "--device", "cpu", *map(str, flags)])
        return capsys.readouterr()

    return command


@pytest.fixture
def script(monkeypatch):
    """Makes the model write these rows of ids, one for each prompt. Gives the prompts that it then saw."""

    def play(*replies):
        prompts, left = [], iter(replies)

        def stream(model, params, rows, request, cache):
            prompts.append(TOKENIZER.decode(rows[0]))
            return (Token(0, token, 0.0, False) for token in itertools.islice(next(left), request.most))

        monkeypatch.setattr(generate, "stream", stream)
        return prompts

    return play


def test_a_chat_is_answered_as_transformers_answers_it(capsys):
    messages = [system("Answer in one word."), user("What is the capital of France?")]
    tokenizer = transformers.AutoTokenizer.from_pretrained(INSTRUCT)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype="float32")
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    *new, last = oracle.generate(**given, max_new_tokens=40, do_sample=False)[0, given["input_ids"].shape[1] :]
    flags = ["--system", messages[0]["content"], "--prompt", messages[1]["content"], "--no-compile", "--device", "cpu"]
    run("generate", ["--model", INSTRUCT, "--chat", *flags])
    assert last == tokenizer.eos_token_id and capsys.readouterr().out == tokenizer.decode(torch.stack(new)) + "\n"


def test_a_conversation_remembers_its_turns(say, script, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS), encoding="utf-16")
    prompts = script([*b"tide()", END, *b"more"], [*"Très tôt".encode(), END])
    said = say("--chat", "--system", "Hi", "--tools", tmp_path / "tools.json", stdin="Tide?\n\n/tool 06:10\n")
    assert (said.out, said.err) == ("tide()\nTrès tôt\n", "")
    first = "tide;system:Hi<|end|>user:Tide?<|end|>assistant:"
    assert prompts == [first, first + "tide()<|end|>tool:06:10<|end|>assistant:"]


def test_a_conversation_is_not_read_again(say, monkeypatch):
    starts, read = [], Session.read
    monkeypatch.setattr(Session, "read", lambda self, rows, start: starts.append(start) or read(self, rows, start))
    say("--chat", "--max-new-tokens", 1, stdin="One\nTwo\n")
    assert starts[0] == 0 and starts[1] >= len(b"user:Oneassistant:") + 1


def test_at_a_terminal_ctrl_c_drops_only_its_turn(say, script, monkeypatch):
    def interrupted():
        yield ord("A")
        raise KeyboardInterrupt

    prompts = script(interrupted(), [ord("B"), END])
    monkeypatch.setattr(io, "StringIO", type("Terminal", (io.StringIO,), {"isatty": lambda _: True}))
    assert "Interrupted. That turn is left out." in say("--chat", stdin="One\nTwo\n").err
    assert prompts[1] == "user:Two<|end|>assistant:"


@pytest.mark.parametrize("extras", [{"eos_token_id": [258, 35]}, {"generation_config": {"eos_token_id": [258, 35]}}])
def test_it_follows_the_checkpoints_stop_tokens(say, script, tmp_path, extras):
    script(*[[*b"a", END, *b"b#c"]] * 2)
    assert say("--prompt", "x").out == "xa<|end|>b#c\n"
    saved(tmp_path / "model", **extras)
    assert say("--prompt", "x").out == "xa<|end|>b\n"


def test_stop_strings_and_spare_ids_are_not_printed(say, script):
    script([*b"a EN", SPARE, *b"Tb END c"], list(b"a EN"), list(b"abc"))
    assert say("--prompt", "END ", "--stop", "END", "?").out == "END a ENTb \n"
    assert say("--prompt", "x", "--stop", "END").out == "xa EN\n"
    said = say("--chat", "--prompt", "x", "--max-new-tokens", 2)
    assert said.out == "ab\n" and "cut at 2 tokens" in said.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_from_a_file_or_from_standard_input(say, script, tmp_path, encoding):
    (path := tmp_path / "prompt").write_bytes("é\r\nb\r\n".encode(encoding))
    prompts = script(*[[258]] * 3)
    assert say("--prompt-file", path).out == say("--prompt-file", "-", stdin="é\nb\n").out == "é\nb\n\n"
    say("--chat", "--prompt-file", path)
    assert prompts == ["<s>é\nb\n"] * 2 + ["user:é\nb<|end|>assistant:"]


def test_an_adapter_gives_the_merged_models_text(say, tmp_path):
    model, params = zoo.lora.add(*saved(tmp_path / "model"), rank=2)
    params = {name: torch.randn_like(x) if name.endswith("lora_b") else x for name, x in params.items()}
    zoo.lora.save(model, params, tmp_path / "adapter")
    flags = "--prompt", "x", "--max-new-tokens", 6
    plain, adapted = say(*flags).out, say(*flags, "--adapter", tmp_path / "adapter").out
    zoo.save(*zoo.lora.merge(model, params), tmp_path / "model", tokenizer=TOKENIZER)
    assert say(*flags).out == adapted != plain
    zoo.lora.save(model, params, tmp_path / "adapter", base="someone/another")
    with pytest.warns(UserWarning, match="was trained on someone/another"):
        say(*flags, "--adapter", tmp_path / "adapter")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ([], "--prompt or --prompt-file"),
        (["--prompt", "x", "--system", "y"], "--system is for chats"),
        (["--prompt", "x", "--prompt-file", "-"], "Leave one out"),
        (["--prompt-file", "-"], "Standard input must not be empty"),
        (["--prompt-file", "absent.txt"], "absent.txt"),
        (["--prompt", "x", "--stop", ""], "--stop must not be empty"),
        (["--chat", "--tools", "absent.json"], "--tools takes a JSON file"),
        (["--chat", "--chat-template", "absent.jinja"], "chatml or a Jinja file"),
        (["--chat", "--chat-template", "chatml"], "--add-tokens '<|im_start|>' '<|im_end|>'"),
    ],
)
def test_flags_that_cannot_work_are_refused(say, capsys, flags, complaint):
    with pytest.raises(SystemExit):
        say(*flags)
    assert complaint in capsys.readouterr().err


def test_a_prompt_from_a_pipe_and_a_repeated_stop(say, capsys):
    read, write = os.pipe()
    os.write(write, "Café".encode())
    os.close(write)
    assert say("--prompt-file", f"/dev/fd/{read}", "--max-new-tokens", 1).out.startswith("Café")
    with pytest.raises(SystemExit):
        say("--prompt", "A", "--stop", "4", "--stop", "6")
    assert "Write --stop A B" in capsys.readouterr().err
