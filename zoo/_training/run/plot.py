"""Curves of one or more runs, as a picture."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from zoo._atomic import write_file
from zoo._errors import InputError, printable
from zoo._training.run.metrics import METRICS, read_metrics

_POINTS = 40  # a longer curve is drawn faintly, under its means in about this many bins


def plot(runs: Sequence[Path], path: Path, metric: str = "loss", against: str = "step", log: bool = False) -> None:
    """`against` is "step", "tokens" or "seconds"."""
    from matplotlib import ticker
    from matplotlib.figure import Figure  # not pyplot, which would show it in a notebook

    figure = Figure(figsize=(8, 4.5), dpi=130, layout="constrained")
    kind = path.suffix[1:].lower()
    if kind not in figure.canvas.get_supported_filetypes():
        raise InputError(f"The name of the picture must end in .png, .svg or .pdf, got {path}.")
    axes = figure.subplots()
    names = [(run.parent if run.is_file() else run).resolve().name for run in runs]
    names = names if len(set(names)) == len(names) else list(map(str, runs))
    held_out, unit = False, "token"
    for number, (run, name) in enumerate(zip(runs, names, strict=True)):
        colour, curves = f"C{number}", _curves(run, metric, against)
        x, y = curves[metric]
        if (width := len(y) // _POINTS) > 1:
            axes.plot(x, y, color=colour, alpha=0.2, linewidth=0.6)
            # The first steps fall fast, so the first bins are narrow.
            starts = np.unique(
                np.r_[np.geomspace(1, 4 * width, 12).astype(int) - 1, np.arange(5 * width, len(y), width)]
            )
            x, y = (np.add.reduceat(values, starts) / np.diff(starts, append=len(values)) for values in (x, y))
        label = "training" if len(runs) == 1 and (metric == "loss" or f"held_out_{metric}" in curves) else name
        axes.plot(x, y, color=colour, linewidth=1.5, marker="." if len(y) < 20 else None, label=_plain(label))
        unit = "pair" if "margin" in curves else unit  # as DPO reports it
        if f"held_out_{metric}" in curves:
            axes.plot(*curves[f"held_out_{metric}"], "o", color=colour, markerfacecolor="white", markersize=5, zorder=3)
            held_out = True
    if held_out:
        axes.plot([], [], "o", color="grey" if len(runs) > 1 else "C0", markerfacecolor="white", label="held out")
    axes.set(xlabel=against, ylabel=f"loss (nats a {unit})" if metric == "loss" else _plain(metric.replace("_", " ")))
    axes.set(yscale="log" if log else "linear")
    if log:
        axes.yaxis.set_major_formatter("{x:g}")
        low, high = axes.get_ylim()
        axes.yaxis.set_minor_formatter("{x:g}" if high < 10 * low else "")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=against != "seconds", steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep="") if against == "tokens" else "{x:,.10g}")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right" if "loss" in metric else "best")
    figure.savefig(picture := io.BytesIO(), format=kind)
    write_file(path, picture.getvalue())


def _plain(label: str) -> str:
    """matplotlib hides a label that starts with _, and reads maths between dollars."""
    return " " * label.startswith("_") + printable(label).replace("$", r"\$")


def _curves(run: Path, metric: str, against: str) -> dict[str, np.ndarray]:
    """[2, points] for the metric, and where there are any, for its held-out values and for "margin"."""
    path = run if run.is_file() else run / METRICS
    if not path.is_file():
        raise InputError(f"There is no {path}. Name the folder of a run.")
    held_out = f"held_out_{metric}"
    measured = metric if metric.startswith("held_out_") else held_out  # also before the first step
    points: dict[str, list[tuple[float, float]]] = {metric: [], held_out: [], "margin": []}
    seen, x = set(), 0.0
    for line, _ in read_metrics(path):
        if not isinstance(line.get(against), int | float):
            raise InputError(f"{path} does not record {against}. Plot against the step.")
        if isinstance(before := line.get(f"{measured}_before"), float):
            points[measured].append((line["step"] - 1 if against == "step" else x, before))
        x = line["step"] if against == "step" else x + line[against]
        seen |= (numbers := {name for name, y in line.items() if isinstance(y, int | float)})
        for name in numbers & points.keys():
            points[name].append((x, line[name]))
    if not points[metric]:
        known = ", ".join(sorted(seen - {"format"})) or "no steps"
        raise InputError(f"{path} has no values of {metric}. It has {known}.")
    return {name: np.array(found, float).T for name, found in points.items() if found}
