"""`zoo eval`: a model's perplexity on some data, its loss by position, and the retrieval test."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import parallel
import zoo
from layers._core import Params
from parallel._internal import Channel, agree, naming_lost_ranks
from zoo._atomic import write_file
from zoo._cli.choices import telling_choices
from zoo._cli.data import DataSettings, check_data, evaluation_data
from zoo._cli.flags import check_numbers
from zoo._cli.heat_map import draw_heat_map
from zoo._cli.machine import MachineSettings, say
from zoo._cli.model import ModelChoice, ModelSettings, choose_model
from zoo._cli.retrieval import Cell, RetrievalSettings, cells_by_length, lengths_to_test, table_rows
from zoo._data.read.hub import same_commits
from zoo._errors import InputError
from zoo._models.batch import NO_TARGET, Batch
from zoo._models.presets import PRESETS
from zoo._pretrained.mistaken import ADAPTER_CONFIG, adapter_base, warn_of_another_base
from zoo._pretrained.source import find
from zoo._training.run.folder import read_record
from zoo.lora._peft import open_adapter

# A reader of the first would take an adapter's results for the model's own, and one of either would look for a loss.
FORMAT, WITH_ADAPTER, OF_RETRIEVAL = 1, 2, 3
_FIRST_RANGE = 16  # positions; each later range is as long as all those before it
_ONLY_FOR_LOSS = [field.name for field in dataclasses.fields(DataSettings) if field.name != "tokens_per_step"]
_ONLY_FOR_LOSS += ["layout", "strategy", "shard_over"]


@dataclass(frozen=True, kw_only=True)
class Settings(RetrievalSettings, MachineSettings, DataSettings, ModelSettings):
    """Measure a model's loss over all of the data and by position, or with --retrieval how far back it finds a key."""

    adapter: str | None = None
    """A LoRA adapter for --model: its folder, or its name on the Hub. If it has a tokenizer, that is used."""
    config: Path | None = None
    """A TOML file of settings. Flags override it."""
    out: Path | None = None
    """A JSON file for the results."""

    def validate(self) -> None:
        check_numbers(self)
        self.check_retrieval()
        if self.retrieval and (given := self.changed(_ONLY_FOR_LOSS)):
            raise InputError(f"--retrieval writes its own texts, of --lengths, and has no use for {given[0]}. Omit it.")
        if self.retrieval and self.rope_scaling and not (self.context_length or self.lengths):
            raise InputError("--rope-scaling needs the length to extend to: --context-length, or --lengths.")
        if self.plot and self.plot == self.out:
            raise InputError("--plot and --out name the same file. Choose two.")


def run(settings: Settings) -> None:
    settings.validate()
    mesh = settings.connect()
    with same_commits(settings.data, channel := Channel(mesh)), telling_choices(lambda text: say(mesh, text)):
        with channel.patiently():
            if not settings.retrieval:
                check_data(settings)
            settings.check_compiler(mesh)
        if settings.out and (out := settings.out.expanduser()).is_dir():
            raise InputError(f"--out names the JSON file to write, but {out} is a folder.")
        (_test_retrieval if settings.retrieval else _evaluate)(_of_finished_run(settings), mesh, channel)


def _of_finished_run(settings: Settings) -> Settings:
    """A run's folder stands for its final/. While a run is being extended, that holds an earlier model."""
    folder = Path(settings.model).expanduser()
    is_run = not settings.has_new_weights and not (folder / "config.json").exists() and (folder / "final").is_dir()
    finished = is_run and read_record(folder).get("exported")
    return dataclasses.replace(settings, model=str(Path(settings.model, "final"))) if finished else settings


def _load(settings: Settings, mesh: parallel.Mesh, channel: Channel) -> ModelChoice:
    with channel.patiently():
        adapted = _for_adapter(settings)
    chosen = choose_model(adapted, 0, channel, **settings.where(mesh))
    agree(mesh, chosen.identity)
    if settings.adapter is not None:
        commit = open_adapter(settings.adapter, None, channel)[0].commit  # whole weights do not show their ranks
        model, params = zoo.lora.load(chosen.model, chosen.params(), settings.adapter, revision=commit)
        chosen = dataclasses.replace(chosen, model=model, params=lambda: params)
    if settings.model.lower() in PRESETS:
        say(mesh, f"warning: {settings.model} is a preset, with random weights. --model names a trained checkpoint.")
    precision = settings.precision or ("bfloat16" if mesh.device.type == "cuda" else None)
    options = {"layout": settings.layout, "strategy": settings.strategy, "precision": precision}
    return dataclasses.replace(chosen, model=chosen.model.with_options(**options))  # type: ignore[arg-type]


def _store(settings: Settings, result: dict[str, Any]) -> None:
    if settings.out:
        adapter = {} if settings.adapter is None else {"format": WITH_ADAPTER, "adapter": settings.adapter}
        content = json.dumps({"format": FORMAT, "model": settings.model} | adapter | result, indent=2)
        write_file(settings.out.expanduser(), content.encode() + b"\n")


def _evaluate(settings: Settings, mesh: parallel.Mesh, channel: Channel) -> None:
    chosen = _load(settings, mesh, channel)
    model, over = chosen.model, mesh if mesh.size > 1 else None
    with channel.patiently():
        data = evaluation_data(settings, chosen.tokenizer, model.config.vocab_size, model.config)
    agree(mesh, data.identity)
    say(mesh, data.summary)

    def losses(params: Params, batch: Batch) -> Tensor:
        return zoo.token_losses(model, params, batch, over)

    each = parallel.jit(losses, compile=settings.compile_mode(mesh))
    with torch.no_grad(), naming_lost_ranks(mesh):
        result = _measure(each, chosen.params(), _with_progress(data.batches, mesh.rank > 0), mesh.device)
    if mesh.rank == 0:
        print(_table(result))
        _store(settings, result)


def _test_retrieval(settings: Settings, mesh: parallel.Mesh, channel: Channel) -> None:
    """The results are stored after each length, since the next may not fit in memory."""
    extended_to = settings.context_length or (max(settings.lengths) if settings.rope_scaling else None)
    chosen = _load(dataclasses.replace(settings, context_length=extended_to, shard_params=False), mesh, channel)
    context = max(chosen.model.config.max_length, extended_to or 0)
    lengths, cells = lengths_to_test(settings, chosen.model.config, context), list[Cell]()
    say(mesh, f"model: {settings.model}, for {context:,} tokens\nthe share of keys found, by their depth:")
    stored = {"format": OF_RETRIEVAL, "context_length": context, "rope_scaling": settings.rope_scaling}
    stored |= {"chat": settings.chat, "seed": settings.seed}
    title = " with ".join(filter(None, (settings.model, settings.adapter, settings.rope_scaling)))
    loaded = chosen.model, chosen.params(), chosen.tokenizer
    for more in cells_by_length(settings, lengths, *loaded, mesh, settings.tokens_per_step, settings.compile):
        if mesh.rank == 0:
            print(table_rows(more, with_head=not cells), flush=True)
            cells += more
            _store(settings, stored | {"retrieval": cells})
            if settings.plot:
                draw_heat_map(cells, context, title, settings.plot.expanduser())


def _for_adapter(settings: Settings) -> Settings:
    if settings.adapter is None:
        return settings
    source = find(settings.adapter, None, ADAPTER_CONFIG)
    source.fetch(ADAPTER_CONFIG)
    if settings.model.lower() in PRESETS:
        base = adapter_base(source.folder) or "the checkpoint that it adapts"
        raise InputError(f"--adapter needs a trained --model, not the preset {settings.model}. Name {base}.")
    warn_of_another_base(settings.model, settings.adapter, source.folder)
    own = settings.adapter if "tokenizer.json" in source.files else None
    return dataclasses.replace(settings, tokenizer=settings.tokenizer or own)


def _with_progress(batches: Iterable[Batch], silent: bool) -> Iterable[Batch]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(batches, "evaluating", console=console, transient=True, disable=silent or not console.is_terminal)


def _measure(
    losses: Callable[[Params, Batch], Tensor], params: Params, batches: Iterable[Batch], device: torch.device
) -> dict[str, Any]:
    ends = _FIRST_RANGE << torch.arange(32)
    totals, counts, longest = torch.zeros(32, dtype=torch.float64), torch.zeros(32, dtype=torch.int64), 0
    for batch in batches:
        each, scored = losses(params, batch.to(device)).cpu(), batch.targets != NO_TARGET
        positions = batch.positions[scored]
        ranges = torch.bucketize(positions, ends, right=True)
        totals.index_add_(0, ranges, each[scored].double())
        counts += ranges.bincount(minlength=32)
        longest = max(longest, int(positions.max()) if len(positions) else 0)
    if not counts.any():
        raise InputError("There is nothing to evaluate: the data holds no targets.")
    if not totals.sum().isfinite():
        raise InputError("The model's loss is not finite. Check its weights, or try --precision float32.")

    def scores(total: float, count: int) -> dict[str, Any]:
        return {"targets": count, "loss": total / count, "perplexity": math.exp(min(total / count, 700))}

    by_position = [
        {"first": end // 2 if end > _FIRST_RANGE else 0, "last": min(end - 1, longest)} | scores(total, count)
        for end, total, count in zip(ends.tolist(), totals.tolist(), counts.tolist(), strict=True)
        if count
    ]
    return scores(float(totals.sum()), int(counts.sum())) | {"by_position": by_position}


def _table(result: dict[str, Any]) -> str:
    rows = {f"{row['first']:,}-{row['last']:,}": row for row in result["by_position"]} | {"all": result}
    lines = [f"{name:>17} {x['targets']:>13,} {x['loss']:>8.4f} {x['perplexity']:>11,.3f}" for name, x in rows.items()]
    return "\n".join([f"{'positions':>17} {'targets':>13} {'loss':>8} {'perplexity':>11}", *lines])
