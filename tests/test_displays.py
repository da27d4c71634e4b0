"""What a notebook shows for a mask, a mesh and a model."""

import re
from xml.etree import ElementTree

import pytest
import torch

import layers
import parallel
import zoo
from tests.zoo.small import Mixer

SEGMENTS = torch.tensor([[0] * 5 + [1] * 7, [0] * 9 + [-1] * 3])
STRIDES = torch.tensor([1, 2, 3])


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).findall(".//{*}text")]


def pictures(mask, cells):
    """The drawing, read back as shades [panels, cells, cells]."""
    panels = ElementTree.fromstring(mask._repr_svg_()).findall("{*}g")
    found = torch.zeros(len(panels), cells, cells)
    for picture, panel in zip(found, panels, strict=True):
        for path in panel.findall(".//{*}path"):
            for x, y, count in (map(int, run) for run in re.findall(r"M(\d+) (\d+)h(\d+)", path.get("d"))):
                picture[y, x : x + count] = float(path.get("fill-opacity"))
    return found


@pytest.mark.parametrize(
    ("mask", "length", "sizes"),
    [
        (layers.causal(), 32, {}),
        (layers.chunked(20), 60, {}),
        (layers.mask_from_fn(lambda b, h, q, k: (q >= k) & (q - k < 40)), 120, {}),
        (layers.sliding_window(torch.tensor([3, 12])), 36, {}),
        (layers.causal() & layers.documents(SEGMENTS), 12, {}),
        (layers.padding(SEGMENTS >= 0) | layers.sliding_window(2), 12, {}),
        (layers.mask_from_fn(lambda b, h, q, k: (q - k) % STRIDES[h] == 0), 32, {"heads": 3}),
        (layers.mask_from_fn(lambda b, h, q, k: SEGMENTS[b, q] <= SEGMENTS[b, k]), 12, {"batch": 2}),
    ],
    ids=repr,
)
def test_a_mask_draws_what_it_sees(mask, length, sizes):
    assert torch.equal(pictures(mask, length), mask.dense(length, **sizes).reshape(-1, length, length).float())


def test_a_long_mask_is_sampled_and_says_so():
    mask = layers.causal() & layers.documents((torch.arange(1 << 20) >> 18).expand(6, -1))
    expected = torch.block_diag(*[torch.ones(32, 32, dtype=torch.bool).tril()] * 4)
    assert torch.equal(pictures(mask, 128) > 0, expected.expand(4, -1, -1))
    assert "1,048,576 tokens, sampled at 128" in texts(mask._repr_svg_())[0] and "row 3 of 6" in mask._repr_svg_()


@pytest.mark.parametrize("parity", [0, 1])
def test_a_long_periodic_mask_is_shaded_by_how_much_it_sees(parity):
    mask = layers.sliding_window(512) & layers.mask_from_fn(lambda b, h, q, k: (q - k) % 2 == parity)
    assert pictures(mask, 128).mean() == pytest.approx(mask.dense(1536).float().mean().item(), rel=0.2)


def test_a_mask_of_no_tokens_has_no_picture():
    assert layers.documents(torch.zeros(0, dtype=torch.long))._repr_svg_() is None


def test_a_mesh_draws_each_rank_at_its_place():
    _, *shown = texts(parallel.Mesh.simulated(data=2, seq=3)._repr_svg_())
    assert shown == ["seq 0", "seq 1", "seq 2", "data 0", "0", "1", "2", "data 1", "3", "4", "5"]
    assert "4,096 ranks, of which 256 are drawn" in parallel.Mesh.simulated(a=8, b=8, c=64)._repr_svg_()


def test_a_model_lists_its_parameters_by_kind():
    html = zoo.Model(zoo.preset("135m"))._repr_html_()
    rows = {row[0][0].text: [cell.text for cell in row[1:4]] for row in ElementTree.fromstring(f"<a>{html}</a>")[1][1:]}
    assert rows["blocks.*.attention.k.weight"] == ["[192, 576]", "30", "3,317,760"]
    assert sum(int(size.replace(",", "")) for _, _, size in rows.values()) == 134_515_008  # as published
    assert "134,515,008 parameters" in html and "Mixer" in zoo.Model(Mixer())._repr_html_()
