"""`zoo plan`: what a `zoo train` command would hold and send on each rank, found with no GPU and no weights."""

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any, Literal

import parallel
import zoo
from layers._core import Remat, is_balancing_bias
from parallel._internal import abstract_mesh
from zoo._cli import settings as training
from zoo._cli.choices import telling_choices
from zoo._cli.estimates import Mixes, Needs, by_policy, from_config_alone, leanest, prepared, state_bytes
from zoo._cli.flags import flag
from zoo._cli.meshes import suggest
from zoo._cli.remedies import advice
from zoo._errors import InputError, printable
from zoo._training.step.frozen import KEPT_WHOLE
from zoo._training.step.memory import ADVICE, GIB
from zoo._training.step.search import fastest, in_words


@dataclass(frozen=True, kw_only=True)
class Settings(training.Settings):
    """Estimate each rank's memory and traffic for `zoo train` with the same flags. It reads only config.json."""

    device: Literal["cpu", "cuda"] | None = "cuda"
    """The kind of device to plan for."""
    gpus: int | None = None
    """In place of --mesh: suggest a mesh for so many GPUs in all, and plan for that."""
    hosts: int = 1
    """Among how many hosts those GPUs are."""

    def validate(self) -> None:
        super().validate()
        if self.gpus is None and self.hosts != 1:
            raise InputError("--hosts goes with --gpus. Add that, or leave it out.")
        if self.gpus is not None and (self.mesh or self.shard_over):
            raise InputError("--gpus asks for a suggestion of --mesh and --shard-over. Leave out either it or those.")
        if self.gpus is not None and not (0 < self.hosts <= self.gpus and self.gpus % self.hosts == 0):
            raise InputError(f"--gpus ({self.gpus}) must be a multiple of --hosts ({self.hosts}), and both positive.")


def run(settings: Settings) -> None:
    settings.validate()
    _plan(settings if settings.gpus is None else _with_suggestion(settings, settings.gpus))


def _with_suggestion(given: Settings, gpus: int) -> Settings:
    settings, chosen, batch = prepared(from_config_alone(given)[0])
    rows, state = len(batch.tokens) // settings.accumulate, state_bytes(settings, chosen)
    mesh, shard_over, ring, reasons = suggest(gpus, given.hosts, rows, chosen.model.config, state, given)
    flags = f"--mesh {mesh}" + f" --shard-over {shard_over}" * bool(shard_over) + " --strategy ring" * ring
    print(f"Suggested: {flags}", *reasons, sep="\n  ", end="\n\n")
    return dataclasses.replace(given, mesh=mesh, shard_over=shard_over, strategy="ring" if ring else given.strategy)


def _plan(settings: training.Settings) -> None:
    given, (settings, has_vision) = settings, from_config_alone(settings)
    settings, chosen, batch = prepared(settings)
    axes, gpu = settings._axes() or {"data": 1}, settings.device != "cpu"
    settings.check_shard_over(axes)
    (rows, length), size = batch.tokens.shape, math.prod(axes.values())
    count = f"{_count(chosen.model):,} parameters{' in its text model' * has_vision}"
    print(
        f"{printable(settings.model)}: {count}, {rows} × {length:,} tokens a step, "
        f"{settings.precision or 'float32'} products, on {size} {'GPU' if gpu else 'CPU process'}"
        + ("" if size == 1 else "s" if gpu else "es")
        + f"\n\n{'--remat':<22}{'state':>9}{'step':>9}{'total':>9}   GiB a rank"
    )
    limit, fits, table = settings.memory_limit, False, dict[Remat, Needs]()
    choices: list[str] = []
    with abstract_mesh(settings.shard_over, **axes) as mesh, telling_choices(choices.append):
        for policy, needs in by_policy(settings, chosen, batch, mesh):
            table[policy] = needs
            first = not fits and limit is not None and needs.fit(settings)
            fits |= first
            sizes = "".join(f" {x / GIB:>8.2f}" for x in (needs.held, needs.step, needs.device))
            on_host = f"   and {needs.host / GIB:.2f} on the host" * bool(needs.host)
            on_host += ", over its limit" * (not needs.fit(dataclasses.replace(settings, memory_limit=None)))
            print(f"{policy:<22}{sizes}{on_host}" + "   the fastest within --memory-limit" * first, flush=True)
        if size > 1 and table:
            _print_traffic(table)
        if choices:
            print("", *(f"{text.capitalize()}." for text in choices), sep="\n")
        frozen = max((needs.frozen for needs in table.values() if settings.remat == "auto"), default=0)
        if frozen:
            print(
                f"\nWith {frozen / GIB:.2f} GiB to spare, --remat auto keeps the frozen weights whole on each rank, "
                "and sends none of them."
            )
        if limit is None or (table["none"].fit(settings) and not frozen):
            return
        mixes = Mixes(settings, chosen, batch, mesh, table)
        mix, estimate = fastest(mixes.estimate, limit * GIB, mixes.room_on_host)
        if mixes.needs(mix).fit(settings):
            copies = frozen * (estimate.device + frozen <= limit * GIB)
            words = in_words(mix, estimate) + KEPT_WHOLE * bool(copies)
            return print(f"\n--remat auto needs {(estimate.device + copies) / GIB:.2f} GiB, with {words}.")
        host = mixes.needs(mix).host
    name, least = ("memory_limit", estimate.device) if estimate.device > limit * GIB else ("host_memory_limit", host)
    print(f"\nNone is within {flag(name)}: the least is {least / GIB:.2f} GiB.", end=" ", flush=True)
    print(advice(given, estimate.device / GIB, leanest))


def _print_traffic(table: dict[Remat, Needs]) -> None:
    axes = next(iter(table.values())).traffic
    print(f"\n{'--remat':<22}{''.join(f'{axis:>22}' for axis in axes)}   GB that a rank sends, in so many collectives")
    for policy, needs in table.items():
        cells = (f"{x.bytes / 1e9:,.2f} in {x.collectives:,}" for x in needs.traffic.values())
        print(f"{policy:<22}{''.join(f'{cell:>22}' for cell in cells)}", flush=True)


def advice_for_run(
    settings: training.Settings, mesh: parallel.Mesh, least: float, limit: float, host_limit: float
) -> str:
    """For a run whose step needs `least`, which is beyond these limits. All are in GiB."""
    gpu = mesh.device.type == "cuda"
    limits: dict[str, Any] = {"memory_limit": limit, "host_memory_limit": host_limit if gpu else None}
    if "WORLD_SIZE" in os.environ:  # a plan makes a process group of its own
        flags = f"--mesh {','.join(f'{axis}={size}' for axis, size in mesh.shape.items())} --device {mesh.device.type}"
        flags += "".join(f" {flag(name)} {x:.4g}" for name, x in limits.items() if x is not None)
        return f"{ADVICE} With this run's flags and {flags}, it names those that would make the step fit."
    return advice(dataclasses.replace(settings, device="cuda" if gpu else "cpu", **limits), least, leanest)


def _count(model: zoo.Model) -> int:
    """As transformers counts: without what no gradient moves, which it holds as buffers."""
    shapes = model.shapes
    fixed = {name for name in shapes if is_balancing_bias(name, shapes) or name.endswith(".constant_gain")}
    return sum(shape.numel() for name, shape in shapes.items() if name not in fixed)
