"""A mesh as SVG, for notebooks."""

import html
import itertools
import math

_ROWS, _COLUMNS = 16, 16  # more are left out
_WIDTH, _HEIGHT, _TOP = 54, 34, 46  # pixels


def svg(shape: dict[str, int], title: str, own: int | None) -> str:
    """The ranks in a grid whose columns are the last axis. `own` is marked."""
    *outer, (last, across) = shape.items()
    places = itertools.islice(itertools.product(*(range(size) for _, size in outer)), _ROWS)
    labels = [", ".join(f"{name} {i}" for (name, _), i in zip(outer, place, strict=True)) for place in places]
    columns, ranks = min(across, _COLUMNS), math.prod(shape.values())
    left, step = 12 + 7 * max(map(len, labels)), max(_WIDTH, 7 * (len(last) + 4))
    parts = [_text(left + (i + 0.5) * step, _TOP - 6, f"{last} {i}", "middle") for i in range(columns)]
    for row, label in enumerate(labels):
        y = _TOP + row * _HEIGHT
        parts.append(_text(left - 4, y + 21, label, "end"))
        for column in range(columns):
            rank, x = row * across + column, left + column * step
            fill, ink = ("#1f77b4", "white") if rank == own else ("#dbe9f6", "black")
            parts.append(f'<rect x="{x + 2}" y="{y + 2}" width="{step - 4}" height="30" rx="4" fill="{fill}"/>')
            parts.append(_text(x + step / 2, y + 21, str(rank), "middle", ink))
    shown = len(labels) * columns
    title += f": {ranks:,} rank{'s' * (ranks > 1)}" + f", of which {shown} are drawn" * (shown < ranks)
    width = max(left + columns * step, 7 * len(title)) + 12
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_TOP + len(labels) * _HEIGHT + 8}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
        f"{_text(8, 16, title, 'start', 'black')}{''.join(parts)}</svg>"
    )


def _text(x: float, y: float, text: str, anchor: str, fill: str = "#555") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{fill}">{html.escape(text)}</text>'
