"""The CPU kernels that only some shapes reach."""

import pytest
import torch
import torchvision

import pyops

pytestmark = pytest.mark.backends("cpu", "cpu_sanitized")


def scattered_boxes(count):
    """Tiny, large, reversed and far-off ones, half of them on whole pixels."""
    corners = torch.rand(count, 2) * 40 - 8
    sides = torch.randn(count, 2) * torch.logspace(-2, 2, count)[:, None]
    boxes = torch.cat([torch.randint(2, (count, 1)), corners, corners + sides], dim=1)
    boxes[::2] = boxes[::2].round()
    return boxes


@pytest.mark.parametrize("ratio", [1, 2])
@pytest.mark.parametrize("bins", [(1, 1), (2, 3), (7, 7), (1, 32)], ids=str)
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
def test_roi_align_of_few_channels_has_the_bits_of_many(backend, ratio, bins, aligned, dtype):
    maps = torch.randn(2, 16, 21, 25, dtype=dtype).contiguous(memory_format=torch.channels_last)
    maps[:, 0, ::5, ::4], maps[:, 1, 7, 7] = torch.inf, torch.nan
    boxes = scattered_boxes(300)
    boxes[0, 1], boxes[1, 1:] = torch.nan, torch.tensor([-3e38, 0, 3e38, 5])
    many = pyops.roi_align(maps, boxes, bins, 1, ratio, aligned)
    few = pyops.roi_align(maps[:, :3].contiguous(), boxes, bins, 1, ratio, aligned)
    torch.testing.assert_close(few, many[:, :3], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("channels", [32, 64, 48])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_roi_pool_of_several_vectors_of_channels(backend, channels, dtype):
    maps = torch.randint(4, (2, channels, 21, 25)).to(dtype).requires_grad_()  # With many ties.
    boxes = scattered_boxes(60).to(dtype)
    ours, theirs = [ops.roi_pool(maps, boxes, (5, 7)) for ops in (pyops, torchvision.ops)]
    assert torch.equal(ours, theirs)
    upstream = torch.randint_like(ours, 9)
    assert torch.equal(*[torch.autograd.grad(own, maps, upstream)[0] for own in (ours, theirs)])


@pytest.mark.parametrize("size", [(8, 8), (1, 1), (63, 1), (1, 65), (64, 3), (37, 53)], ids=str)
def test_rle_of_masks_stored_by_columns(backend, size):
    masks = torch.rand(6, *size) < torch.tensor([0, 0.02, 0.5, 0.5, 0.98, 1])[:, None, None]
    by_columns = masks.mT.contiguous().mT
    assert pyops.encode_rle(by_columns) == pyops.encode_rle(masks)
