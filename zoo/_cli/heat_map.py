"""The results of the retrieval test, as a picture."""

import io
from pathlib import Path

from zoo._atomic import write_file
from zoo._cli.retrieval import Cell
from zoo._errors import printable


def draw_heat_map(cells: list[Cell], context: int, title: str, path: Path) -> None:
    """A panel for each number of keys. A line parts the lengths within the model's `context` from those beyond it."""
    from matplotlib.figure import Figure

    counts, depths, lengths = (sorted({cell[name] for cell in cells}) for name in ("keys", "depth", "length"))
    found = {(cell["keys"], cell["depth"], cell["length"]): 100 * cell["accuracy"] for cell in cells}
    size = 1.6 + len(counts) * max(0.75 * len(lengths), 2.5), 1.7 + 0.45 * len(depths)
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    panels = figure.subplots(1, len(counts), sharey=True, squeeze=False)[0]
    for keys, axes in zip(counts, panels, strict=True):
        values = [[found[keys, depth, length] for length in lengths] for depth in depths]
        image = axes.imshow(values, cmap="RdYlGn", vmin=0, vmax=100, aspect="auto")
        for y, row in enumerate(values):
            for x, value in enumerate(row):
                axes.text(x, y, f"{value:.0f}", ha="center", va="center", color="black" if 20 < value < 80 else "white")
        axes.set_xticks(range(len(lengths)), [f"{n:,}" for n in lengths], fontsize=9)
        axes.set_yticks(range(len(depths)), [f"{100 * depth:g}%" for depth in depths])
        axes.set(title="one key" if keys == 1 else f"one of {keys} keys", xlabel="tokens")
        if 0 < (within := sum(n <= context for n in lengths)) < len(lengths):
            axes.axvline(within - 0.5, color="black", linestyle="--")
    panels[0].set_ylabel("depth of the key")
    figure.colorbar(image, ax=panels, label="found (%)")
    figure.suptitle(f"{printable(title)}\ncontext of {context:,} tokens", fontsize=10, parse_math=False)
    figure.savefig(picture := io.BytesIO(), format=path.suffix[1:].lower())
    write_file(path, picture.getvalue())
