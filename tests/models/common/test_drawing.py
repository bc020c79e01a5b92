"""Overlays and their legends."""

import pytest
import torch
from PIL import Image, ImageDraw

from pyops.models.common import drawing, lettering


def captioned(name):
    record = {"bbox": [5, 5, 90, 40], "name": name, "score": 1}
    return drawing.objects_on(torch.zeros(3, 60, 100), [record])


def in_legend(name):
    return drawing.with_legend(torch.zeros(3, 60, 100), [(name, (255, 0, 0))])


@pytest.mark.parametrize("draw", [captioned, in_legend])
def test_letters_are_not_boxes(draw):
    """A font draws the same box for every letter that it lacks."""
    pictures = [draw(letter) for letter in "ßäЖяΩλ\U0010fffd"]
    assert len(torch.stack(pictures).unique(dim=0)) == len(pictures)


def test_classes_have_different_colours():
    assert len((drawing.palette(256) * 255).round().unique(dim=0)) == 256


def test_a_legend_has_the_classes_of_the_map_largest_first():
    classes, names = torch.tensor([[2, 2, 2, 0, 0, -1]]), ["a", "b", "c"]
    legend = drawing.class_legend(classes, names)
    assert [name for name, _ in legend] == ["c", "a", "ignored"]
    tint = drawing.classes_on(torch.zeros(3, 1, 6), classes, 3)[:, 0, 0]
    torch.testing.assert_close(tint / 0.55 * 255, torch.tensor(legend[0][1]).float())


@pytest.mark.parametrize("size", [(1, 1), (400, 300), (30, 900)])
def test_a_long_legend_counts_what_it_leaves_out(size, monkeypatch):
    written, picture = [], Image.new("RGB", size, "white")
    monkeypatch.setattr(ImageDraw.ImageDraw, "text", lambda *a, **_: written.append(a[2]))
    lettering.draw_legend(picture, [(f"class\n{n}", (255, 0, 0)) for n in range(300)])
    *names, last = written
    assert names == [f"class {n}" for n in range(len(names))]
    assert last == f"{300 - len(names)} more"
    if size != (1, 1):
        assert picture.getpixel((0, size[1] * 3 // 4 - 1)) == (255, 255, 255)
