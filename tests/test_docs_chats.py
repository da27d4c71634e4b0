"""docs/chats.md takes SmolLM2-135M from a file of chats to a conversation, with its commands as they are written."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_from_a_file_to_a_conversation(tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    program = f"""zoo() {{ "{sys.executable}" -c 'from zoo._cli.main import main; main()' "$@"; }}\n"""
    # glibc would give each large tensor fresh pages, which doubles the time of an uncompiled step in a container.
    env = {"PYTHONPATH": str(ROOT), "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
    env["OMP_NUM_THREADS"] = "1"  # two threads wait for each other while another test holds a core
    page = (ROOT / "docs/chats.md").read_text()
    blocks = re.findall(r"^```sh\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", page, re.DOTALL | re.MULTILINE)
    assert len(blocks) == 3
    for command, shown in blocks:
        done = subprocess.run(
            ["bash", "-c", program + command], cwd=tmp_path, env=os.environ | env, capture_output=True, text=True
        )
        assert done.returncode == 0 and shown in done.stdout, done.stdout + done.stderr
        assert "warning" not in done.stderr
    assert done.stdout == shown

    # The same conversation in transformers, which is told nothing of where to stop.
    final, tools = tmp_path / "runs/tides/final", json.loads((ROOT / "docs/tides-tools.json").read_text())
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    model, chat = transformers.AutoModelForCausalLM.from_pretrained(final), []
    for role, content in ("user", "When is high tide at Poole?"), ("tool", "11:40"):
        chat.append({"role": role, "content": content})
        prompt = tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True, return_tensors="pt")
        *new, last = model.generate(**prompt, max_new_tokens=60)[0, prompt["input_ids"].shape[1] :].tolist()
        assert tokenizer.decode([last]) == "<|im_end|>"
        chat.append({"role": "assistant", "content": tokenizer.decode(new)})
    assert "".join(message["content"] + "\n" for message in chat[1::2]) == shown
