"""`decode_rle` gives pycocotools' masks, and refuses damaged counts."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import pyops
from pyops import reference
from pyops.bench.measure import threads
from tests.helpers import Recorder, assert_same


def decode(backend, rles):
    masks = pyops.decode_rle(rles, backend.device)
    assert masks.is_contiguous()
    assert masks.device.type == backend.device
    assert masks.numel() == 0 or masks.view(torch.uint8).max() <= 1
    return masks.cpu()


@given(
    st.sampled_from([1, 2, 31, 32, 33, 70]),
    st.sampled_from([1, 5, 16, 33, 64, 65, 512, 531]),
    st.sampled_from([0.002, 0.5, 0.998]),
)
def test_it_inverts_pycocotools(backend, height, width, density):
    coco = pytest.importorskip("pycocotools.mask")
    torch.manual_seed(height + width)
    masks = torch.rand(4, height, width) < torch.tensor([density, 0, 1, density])[:, None, None]
    masks[3, : height // 2] = False
    rles = coco.encode(np.asfortranarray(masks.permute(1, 2, 0).byte().numpy()))
    assert_same(decode(backend, rles), masks)
    assert_same(reference.decode_rle(rles), masks)


def test_large_masks_on_several_threads(backend):
    masks = torch.zeros(5, 300, 1100, dtype=torch.bool)
    for n in range(5):
        masks[n, 40 * n : 300 - 20 * n, 200 * n : 300 + 200 * n] = True
    with threads(3):
        assert_same(decode(backend, pyops.encode_rle(backend(masks))), masks)


@pytest.mark.tiny
@pytest.mark.parametrize("counts", [b"132", "132", [1, 3, 2], [1, 1, 0, 2, 1, 0, 1, 0]], ids=repr)
def test_every_form_of_counts(backend, counts):
    masks = decode(backend, [{"size": [2, 3], "counts": counts}])
    assert masks.tolist() == [[[False, True, False], [True, True, False]]]


def test_no_masks_and_no_pixels(backend):
    assert decode(backend, []).shape == (0, 0, 0)
    assert decode(backend, [{"size": [0, 3], "counts": b"0"}]).shape == (1, 0, 3)


def test_coco_s_crowds(backend, data):
    coco = pytest.importorskip("pycocotools.mask")
    annotations = json.loads((data / "coco/annotations/instances_val2017.json").read_text())
    crowds = [item["segmentation"] for item in annotations["annotations"] if item["iscrowd"]][:5]
    assert crowds
    for crowd in crowds:
        expected = coco.decode(coco.frPyObjects(crowd, *crowd["size"]))
        assert_same(decode(backend, [crowd])[0], torch.from_numpy(expected).bool())


@pytest.mark.backends("cpu", "cuda")
def test_opcheck(backend):
    with Recorder("pyops") as recorder:
        decode(backend, [{"size": [2, 3], "counts": b"132"}])
    ((operator, arguments),) = recorder.calls
    torch.library.opcheck(operator, arguments)


def test_it_follows_the_default_device_and_runs_in_compiled_code():
    rles = [{"size": [2, 3], "counts": b"132"}]
    with torch.device("meta"):
        assert pyops.decode_rle(rles).is_meta
    compiled = torch.compile(lambda rles: pyops.decode_rle(rles).sum(), backend="eager")
    assert compiled(rles) == 3


@pytest.mark.parametrize(
    "counts",
    [b"13", b"133", b"13P", b"1 32", "b'132'", "13é", b"", b"o" * 20, [1, 3], [7, -1], [2**61, 6]],
    ids=repr,
)
def test_damaged_counts_are_refused(counts):
    rles = [{"size": [2, 3], "counts": b"132"}, {"size": [2, 3], "counts": counts}]
    with pytest.raises(ValueError, match=r"^decode_rle: the counts of rles\[1\] must be runs of 6"):
        pyops.decode_rle(rles)


@pytest.mark.parametrize(
    ("rles", "message"),
    [
        ({"size": [2, 3], "counts": b"6"}, "rles must be a list of RLE dicts"),
        ([[[0, 0, 4, 0, 4, 4]]], r"rles\[0\] must be an RLE dict with a size and counts"),
        ([{"size": [2, 3], "counts": [1.5, 4.5]}], r"rles\[0\] must be an RLE dict"),
        ([{"size": [2], "counts": b"2"}], r"size must be an integer or \(height, width\)"),
        ([{"size": [2, -3], "counts": b"6"}], "the masks must have one height and width"),
        ([{"size": size, "counts": b"6"} for size in ([2, 3], [3, 2])], "the masks must have one"),
        ([{"size": [2**20] * 2, "counts": [2**40]}], "the masks must have at most 1073741824 pix"),
    ],
)
def test_wrong_arguments(rles, message):
    with pytest.raises((ValueError, TypeError), match=f"^decode_rle: {message}"):
        pyops.decode_rle(rles)
