"""Steps on completions that share a prompt, beside steps that compute the prompt again for each.

    python benchmarks/groups.py [--cases group dpo] [--attention sdpa]
    python benchmarks/groups.py --device cpu

"group" is a policy gradient on one prompt's eight completions. Its peer is our own step on eight rows, a row at a time,
so that it need recompute nothing. "dpo" trains on one pair a step. Its peers are TRL's `DPOTrainer.compute_loss`, and
the same loss with a head that runs on the answers alone; both have transformers' model with compiled blocks. Weights,
products and optimizer are those of `train_step.py`, and on a GPU each reference is in bfloat16. Each system has a
process of its own.
"""

import argparse
import functools
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import train_peers
from train_step import peak_on_gpu

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import parallel
import zoo

BETA = 0.1


class Case(NamedTuple):
    preset: str
    prompt: int
    completions: int
    length: int

    def __str__(self):
        return f"{self.preset}: {self.prompt:,} + {self.completions} × {self.length}"

    def rows(self, device):
        """[completions, prompt + length], alike in their prompts."""
        shape, generator = (self.completions, self.prompt + self.length), torch.Generator().manual_seed(0)
        rows = torch.randint(256, shape, generator=generator)
        rows[:, : self.prompt] = rows[0, : self.prompt]
        return rows.to(device)

    def groups(self, device):
        rows, tokens = self.rows("cpu"), self.prompt + self.completions * (self.length + 1)
        buckets = parallel.Buckets([-(-tokens // 64) * 64])
        return zoo.Groups.from_ids([(rows[0, : self.prompt], rows[:, self.prompt :])], buckets).to(device)


CASES = {
    "cuda": {"group": Case("1b", 16384, 8, 512), "dpo": Case("1b", 8192, 2, 512)},
    "cpu": {"group": Case("135m", 1024, 8, 32), "dpo": Case("135m", 1024, 2, 64)},
}


def stepping(model, params, batch, **options):
    optimizer = zoo.optim.chain(zoo.optim.clip_by_global_norm(1.0), zoo.optim.adamw(train_peers.LR))
    step = zoo.train_step(model, optimizer, remat="auto", donate=True, **options)
    state = zoo.TrainState.create(params, optimizer)

    def run():
        nonlocal state
        state, metrics = step(state, batch)
        return metrics["loss"]

    return run


def policy_gradient(model, params, batch, *, mesh, seed):
    rows, advantages = batch
    return (zoo.token_losses(model, params, rows, mesh) * advantages).sum(), (rows.targets >= 0).sum(), {}


def shared(case, flags):
    model, groups = zoo.Model(zoo.preset(case.preset)), case.groups(flags.device)
    batch = groups, groups.spread(torch.arange(case.completions) / case.completions)
    return stepping(model, model.init(device=flags.device), batch, loss=policy_gradient)


def separate(case, flags):
    model, rows = zoo.Model(zoo.preset(case.preset)), zoo.Batch.from_tokens(case.rows(flags.device))
    rows.targets[:, : case.prompt - 1] = -100
    batch = rows, torch.arange(case.completions, device=flags.device)[:, None] / case.completions
    return stepping(model, model.init(device=flags.device), batch, loss=policy_gradient, accumulate=case.completions)


def our_dpo(case, flags):
    model = zoo.Model(zoo.preset(case.preset))
    params, dtype = model.init(device=flags.device), torch.bfloat16 if flags.device == "cuda" else torch.float32
    loss = zoo.dpo_loss({name: x.to(dtype, copy=True) for name, x in params.items()}, beta=BETA)
    return stepping(model, params, case.groups(flags.device), loss=loss)


def their_models(case, flags):
    model, reference = (train_peers._model(zoo.preset(case.preset), flags.device, compiled=True) for _ in range(2))
    reference.load_state_dict(model.state_dict())
    if flags.attention == "fa4":
        import train_flash
        from transformers import AttentionInterface

        whole_rows = functools.partial(train_flash.attention, bounds=None, longest=case.prompt + case.length)
        AttentionInterface.register("fa4", whole_rows)
    for each in model, reference:
        each.config._attn_implementation = flags.attention
    return model, reference.to(torch.bfloat16 if flags.device == "cuda" else torch.float32).requires_grad_(False)


def their_step(model, device, loss):
    step, case = train_peers._training(model, device, lambda *_: loss()), argparse.Namespace(peers_recompute=False)
    return lambda: step(None, case)


def trl(case, flags):
    import datasets
    import tokenizers
    import transformers
    from trl import DPOConfig, DPOTrainer

    model, reference = their_models(case, flags)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(258)}, "257"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="256", pad_token="257")
    rows = case.rows("cpu")
    parts = {
        "prompt": rows[0, : case.prompt],
        "chosen": rows[0, case.prompt : -1],
        "rejected": rows[1, case.prompt : -1],
    }
    data = datasets.Dataset.from_list([{key: "".join(f" {n}" for n in x.tolist()) for key, x in parts.items()}])
    options = {"use_cpu": flags.device == "cpu", "bf16": False, "gradient_checkpointing": False, "max_length": None}
    args = DPOConfig(tempfile.gettempdir(), beta=BETA, report_to=[], **options)  # it adds the answers' last token
    trainer = DPOTrainer(model, reference, args, train_dataset=data, processing_class=tokenizer)
    batch = {key: x.to(flags.device) for key, x in trainer.data_collator(list(trainer.train_dataset)).items()}
    return their_step(model, flags.device, lambda: trainer.compute_loss(model, dict(batch)))


def same_loss(case, flags):
    (model, reference), rows = their_models(case, flags), case.rows(flags.device)

    @torch.compile(dynamic=False)
    def head(weight, hidden):
        return -F.cross_entropy((hidden @ weight.T).float().mT, rows[:, case.prompt :], reduction="none").sum(1)

    def logprobs(model):
        return head(model.lm_head.weight, model.model(rows).last_hidden_state[:, case.prompt - 1 : -1])

    def loss():
        with torch.no_grad():
            before = logprobs(reference)
        chosen, rejected = logprobs(model) - before
        return -F.logsigmoid(BETA * (chosen - rejected))

    return their_step(model, flags.device, loss)


SYSTEMS = {
    "group": {"funczoo": shared, "separate rows": separate},
    "dpo": {"funczoo": our_dpo, "TRL": trl, "transformers": same_loss},
}


def seconds_each(run, steps):
    """Steps follow each other as in training, and only the last is awaited."""
    start = time.perf_counter()
    [run() for _ in range(steps)][-1].item()
    return (time.perf_counter() - start) / steps


def measure(flags):
    (name,), on_gpu = flags.cases, flags.device == "cuda"
    run = SYSTEMS[name][flags.only](CASES[flags.device][name], flags)
    first = float(run())
    gc.collect()
    float(run())
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = seconds_each(run, flags.repeats or (20 if on_gpu else 3))
    print(json.dumps({"seconds": seconds, "loss": first, "peak": f"{peak_on_gpu() / 2**30:.1f}" if on_gpu else ""}))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=CASES, default="cuda")
    parser.add_argument("--cases", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--attention", choices=["fa4", "sdpa"], help="the peers'; fa4 on a GPU needs flash-attn-4")
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--only", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    flags.attention = flags.attention or ("fa4" if flags.device == "cuda" else "sdpa")
    if flags.only:
        return measure(flags)
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    print("| case | system | s a step | ÷ ours | peak GiB | first loss |\n" + "|---" * 6 + "|")
    for name in flags.cases:
        ours = float("nan")
        for system in SYSTEMS[name]:
            command = [sys.executable, *sys.argv, "--only", system, "--cases", name]
            done, start = subprocess.run(command, stdout=subprocess.PIPE, env=env), f"| {CASES[flags.device][name]} |"
            if done.returncode:
                print(start, system, "| failed |")
                continue
            seconds, loss, peak = json.loads(done.stdout.splitlines()[-1]).values()
            ours = seconds if system == "funczoo" else ours
            print(start, f"{system} | {seconds:.3f} | {seconds / ours:.2f} | {peak} | {loss:.4f} |", flush=True)


if __name__ == "__main__":
    main()
