"""`zoo eval --retrieval`: how often a model finds a pass key, by the length of the text and the key's depth in it."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import parallel
import zoo
from layers._core import Params
from zoo._cli.flags import flag
from zoo._cli.pass_keys import ANSWER_TOKENS, NAMES, PassKeys, Trial, is_right
from zoo._errors import InputError

Cell = dict[str, Any]  # as docs/formats.md describes it

_LONGEST = 1 << 26  # tokens
_SHORTEST_BY_DEFAULT = 512
_TOKENS_AT_ONCE = 32768
_PICTURES = ".png", ".svg", ".pdf"


@dataclass(frozen=True, kw_only=True)
class RetrievalSettings:
    retrieval: bool = False
    """In place of the loss: hide pass keys in long texts, and count how often the model finds the one asked for."""
    lengths: tuple[int, ...] = ()
    """Of those texts with their answers, in tokens. By default the model's context and up to four of its halves."""
    depths: tuple[float, ...] = (0.0, 0.25, 0.5, 0.75, 1.0)
    """Where the key stands, from 0 for the start of the text to 1 for its end."""
    keys: tuple[int, ...] = (1, 4)
    """How many keys a text holds. Each number is a test of its own."""
    trials: int = 4
    """Texts for each length, depth and number of keys."""
    chat: bool = False
    """Ask for the key with the chat template."""
    seed: int = 0
    """For the keys and the texts."""
    plot: Path | None = None
    """A file for the heat map: .png, .svg or .pdf."""

    def check_retrieval(self) -> None:
        if not self.retrieval:
            if given := self.changed([field.name for field in dataclasses.fields(RetrievalSettings)]):
                raise InputError(f"{given[0]} is for the retrieval test. Add --retrieval, or leave it out.")
            return
        for name, least, most in ("lengths", 1, _LONGEST), ("depths", 0, 1), ("keys", 1, len(NAMES)):
            values = getattr(self, name)
            if not all(least <= x <= most for x in values) or not (values or name == "lengths"):
                raise InputError(f"{flag(name)} takes numbers from {least} to {most:,}, got {list(values)}.")
        if self.plot and (self.plot.suffix.lower() not in _PICTURES or self.plot.expanduser().is_dir()):
            raise InputError(f"--plot names a file that ends in .png, .svg or .pdf, got {self.plot}.")

    def changed(self, names: Sequence[str]) -> list[str]:
        """The flags of those of these settings that do not have their defaults."""
        names = [name for name in names if getattr(self, name) != getattr(type(self), name)]
        return [flag("no_" * (getattr(self, name) is False) + name) for name in names]


def lengths_to_test(settings: RetrievalSettings, config: zoo.Config, context: int) -> list[int]:
    halves = [context >> n for n in range(5) if not n or context >> n >= _SHORTEST_BY_DEFAULT]
    lengths = sorted(set(settings.lengths or halves))
    if lengths[-1] > (most := config.max_length if config.learned_positions else _LONGEST):
        raise InputError(f"This model can be tested on at most {most:,} tokens, not {lengths[-1]:,}. Lower --lengths.")
    return lengths


def cells_by_length(
    settings: RetrievalSettings,
    lengths: Sequence[int],
    model: zoo.Model,
    params: Params,
    tokenizer: zoo.Tokenizer,
    mesh: parallel.Mesh,
    tokens_at_once: int | None,
    compile: bool,
) -> Iterator[list[Cell]]:
    """Every rank gets all the cells. `tokens_at_once` is for each rank along "data"."""
    texts = PassKeys(tokenizer, settings.chat, settings.seed)
    stop = [tokenizer.eos_id, *(tokenizer._turn_end_ids() if settings.chat else ())]
    grid = list(itertools.product(sorted(set(settings.keys)), sorted(set(settings.depths))))

    def answered(trials: list[Trial]) -> list[dict[str, str]]:
        if (largest := max(max(trial.prompt) for trial in trials)) >= model.config.vocab_size:
            raise InputError(f"The tokenizer gives the id {largest}, which the model lacks. Name its own --tokenizer.")
        prompts = [trial.prompt for trial in trials]
        rows = zoo.generate(model, params, prompts, ANSWER_TOKENS, stop=stop, compile=compile, mesh=mesh)
        answers = (tokenizer._decode_known(row[len(x.prompt) :].tolist()) for x, row in zip(trials, rows, strict=True))
        return [{"key": trial.key, "answer": answer} for trial, answer in zip(trials, answers, strict=True)]

    for length in lengths:
        wanted, answers = list(itertools.product(grid, range(settings.trials))), []
        rows = max((tokens_at_once or _TOKENS_AT_ONCE) // length, 1) * mesh.shape.get("data", 1)
        for at in range(0, len(wanted), rows):
            answers += answered([texts.trial(length, depth, keys, n) for (keys, depth), n in wanted[at : at + rows]])
        in_order, cells = iter(answers), []
        for keys, depth in grid:
            trials = list(itertools.islice(in_order, settings.trials))
            found = sum(is_right(x["answer"], x["key"]) for x in trials) / len(trials)
            cells.append({"length": length, "keys": keys, "depth": depth, "accuracy": found, "trials": trials})
        yield cells


def table_rows(cells: list[Cell], with_head: bool) -> str:
    """Of one length: a row for each number of keys, and a column for each depth."""
    depths = (f"at {100 * depth:g}%" for depth in sorted({cell["depth"] for cell in cells}))
    lines = [["length", "keys", *depths]] * with_head
    for keys, row in itertools.groupby(cells, lambda cell: cell["keys"]):
        lines.append([f"{cells[0]['length']:,}", str(keys), *(f"{cell['accuracy']:.0%}" for cell in row)])
    return "\n".join(" ".join(f"{text:>9}" for text in line) for line in lines)
