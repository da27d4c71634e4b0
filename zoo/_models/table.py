"""A model's parameters as an HTML table, for notebooks."""

import html
import re
from collections import defaultdict
from collections.abc import Mapping

import torch

from zoo._models.config import Config

_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


def describe(config: Config) -> str:
    parts = [f"{config.family}: {config.layers} layers of width {config.dim:,}"]
    if any(map(config._attends, range(config.layers))):
        parts.append(f"{config.heads} query and {config.kv_heads} key heads of {config.head_dim}")
    if config.mixers != ("attention",):
        parts.append(f"mixing by {' / '.join(map(str, config.mixers))}")
    if config.experts:
        parts.append(f"{config.active_experts} of {config.experts} experts")
    if config.labels:
        parts.append(f"a head for {config.labels} score{'s' * (config.labels > 1)}")
    return ", ".join([*parts, f"a vocabulary of {config.vocab_size:,}", f"a context of {config.max_length:,}"])


def table(title: str, shapes: Mapping[str, torch.Size]) -> str:
    """Parameters that differ only in their layer's number share a line."""
    groups = defaultdict(list)
    for name, shape in shapes.items():
        groups[_INDEX.sub("*", name), shape].append(name)
    total = sum(shape.numel() for shape in shapes.values())
    lines = [_line("th", "parameter", "shape", "copies", "size", "share", "")]
    for (pattern, shape), names in groups.items():
        size = len(names) * shape.numel()
        share = size / max(total, 1)
        bar = f'<span style="color:#1f77b4">{"█" * round(20 * share)}</span>'
        name = f"<code>{html.escape(pattern if len(names) > 1 else names[0])}</code>"
        lines.append(_line("td", name, str(list(shape)), str(len(names)), f"{size:,}", f"{share:.1%}", bar))
    return f"<p><b>{total:,} parameters.</b> {html.escape(title)}</p><table>{''.join(lines)}</table>"


def _line(tag: str, *cells: str) -> str:
    sides = "left", "left", "right", "right", "right", "left"
    pairs = zip(sides, cells, strict=True)
    return "<tr>" + "".join(f'<{tag} style="text-align:{side}">{cell}</{tag}>' for side, cell in pairs) + "</tr>"
