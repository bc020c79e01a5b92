"""Every op on real tensors of more than 2^31 elements.

Run them with `make test ARGS="-m huge -n 0"`. The last items of a huge call must equal a call on
those items alone.
"""

import pytest
import torch

import pyops
from tests.helpers import assert_matches, assert_same, with_gradient
from tests.ops.rotated_boxes import random_rotated
from tests.ops.samples import random_boxes

pytestmark = [pytest.mark.huge, pytest.mark.backends("cpu", "cuda")]


def batch(backend, *shape, dtype=torch.float16):
    """Just past 2^31 elements. The last item is unlike the others."""
    first, last = backend(torch.randn(2, *shape[1:]).mul(2).to(dtype))
    tensor = first.expand(shape).contiguous()
    tensor[-1] = last
    assert tensor[:-1].numel() > 2**31
    return tensor


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("pool", [pyops.roi_align, pyops.roi_pool])
def test_pooling_from_a_huge_map(backend, pool, memory_format):
    input = batch(backend, 34, 64, 1024, 1024).contiguous(memory_format=memory_format)
    boxes = backend(random_boxes(20, 1024, 1024))
    whole = with_gradient(lambda x: pool(x, [boxes[:0]] * 33 + [boxes], 7), input)
    alone = with_gradient(lambda x: pool(x, [boxes], 7), input[-1:])
    assert_same((whole[0], whole[1][-1:]), alone)
    assert not whole[1][0].any()


@pytest.mark.parametrize("pool", [pyops.roi_align, pyops.roi_pool])
def test_pooling_to_a_huge_output(backend, pool):
    input, boxes = backend(torch.randn(2, 256, 8, 8).half(), random_boxes(171_200, 8, 8, 1))
    boxes[-2:, 0] = 1
    leaf = input.requires_grad_()
    pooled = pool(leaf, boxes, 7)
    assert pooled.numel() > 2**31
    last = pooled[-2:].detach().clone()
    # The output serves as its own upstream gradient, which saves as much memory again.
    (gradient,) = torch.autograd.grad(pooled, leaf, pooled.detach())
    alone = with_gradient(lambda x: pool(x, boxes[-2:], 7), input, last)
    assert_same((last, gradient[1]), (alone[0], alone[1][1]))


@pytest.mark.parametrize("size", [(1024, 1024), (1100, 1030)])
def test_the_loss_and_the_counts(backend, size):
    logits, target = batch(backend, 15, 150, 1024, 1024), backend(torch.randint(150, (15, *size)))

    def loss(logits):
        own = target[-len(logits) :]
        return pyops.upsample_cross_entropy(logits, own, reduction="none")[-1]

    whole, alone = with_gradient(loss, logits), with_gradient(loss, logits[-1:])
    assert_same((whole[0], whole[1][-1:]), alone)
    del whole
    classes = pyops.upsample_argmax(logits, size)
    assert_same(classes[-1:], pyops.upsample_argmax(logits[-1:], size))
    expected = torch.bincount((target * 150 + classes).flatten()).view(150, 150)
    assert_same(pyops.confusion_matrix(logits, target, 150), expected)


def test_the_loss_of_a_huge_table(backend):
    logits, target = batch(backend, 43_000, 50_000), backend(torch.randint(50_000, (43_000,)))
    whole = with_gradient(lambda x: pyops.cross_entropy(x, target, reduction="none")[-1], logits)
    expected = with_gradient(
        lambda x: torch.nn.functional.cross_entropy(x, target[-1]), logits[-1].double()
    )
    assert_matches(whole[0], expected[0])
    assert_matches(whole[1][-1], expected[1])


def test_labels_in_one_huge_image(backend):
    labels = torch.zeros(1, 2**31 + 9, dtype=torch.uint8, device=backend.device)
    labels[0, -2:] = 1
    assert pyops.confusion_matrix(labels, labels, 2).tolist() == [[2**31 + 7, 0], [0, 2]]
    labels[0, -1] = 7
    with backend.raises_wrong_value(f"flat index {2**31 + 8} "):
        pyops.confusion_matrix(labels, labels, 2)


@pytest.mark.parametrize("large", ["value", "output"])
def test_deformable_attention(backend, large):
    cells, queries = (2**16, 50) if large == "value" else (64, 2**16)
    shapes = [(cells // 8, 8)]
    if large == "value":
        value = batch(backend, 130, cells, 2, 128)
    else:
        value = backend(torch.randn(130, cells, 2, 128).half())
    locations = backend(torch.rand(130, queries, 2, 1, 1, 2))
    weights = backend(torch.rand(130, queries, 2, 1, 1) / 64)

    def last_image(count):
        leaves = [t[-count:].detach().requires_grad_() for t in (value, locations, weights)]
        output = pyops.deformable_attention(leaves[0], shapes, *leaves[1:])
        gradients = torch.autograd.grad(output, leaves, output.detach())
        return [result[-1].clone() for result in (output.detach(), *gradients)]

    assert 129 * 256 * max(cells, queries) > 2**31
    assert_same(last_image(130), last_image(1))


def test_heatmaps(backend):
    maps, rois = batch(backend, 1930, 17, 256, 256), backend(random_boxes(1930, 20, 20))
    for function in (
        pyops.decode_heatmaps,
        lambda x: pyops.heatmap_peaks(x, 9),
        lambda x: pyops.heatmaps_to_keypoints(x, rois[-len(x) :]),
        lambda x: with_gradient(lambda y: pyops.soft_argmax(y)[-1:], x),
    ):
        assert_same([result[-1:] for result in function(maps)], list(function(maps[-1:])))


def test_rotated_iou(backend):
    boxes = backend(random_rotated(46_400, 900))
    assert_same(pyops.box_iou_rotated(boxes, boxes)[-3:], pyops.box_iou_rotated(boxes[-3:], boxes))


def test_resized_masks(backend):
    masks = backend(torch.randn(675, 3, 8, 8).half())
    options = {"image_size": (800, 1333), "padded_size": 32, "input_size": (19, 32)}
    resized = pyops.resize_masks(masks, **options)
    assert resized[:-1].numel() > 2**31
    assert_same(resized[-1:], pyops.resize_masks(masks[-1:], **options))
    del resized
    masks = batch(backend, 685, 3, 1024, 1024)
    assert_same(pyops.resize_masks(masks, 50)[-1:], pyops.resize_masks(masks[-1:], 50))
    assert pyops.resize_masks_rle(masks, 50)[-3:] == pyops.resize_masks_rle(masks[-1:], 50)
    for function in (
        lambda x: pyops.mask_statistics(x, 50)[:2],
        lambda x: pyops.merge_masks(x, x[..., 0, 0], 50),
    ):
        assert_same([result[-1:] for result in function(masks)], list(function(masks[-1:])))


def test_masks(backend):
    masks, boxes = backend(torch.rand(2020, 4, 4).half(), random_boxes(2020, 800, 1333))
    options = {"image_size": (800, 1333), "convention": "detectron2"}
    pasted = pyops.paste_masks(masks, boxes, **options)
    assert pasted[:-3].numel() > 2**31
    assert_same(pasted[-3:], pyops.paste_masks(masks[-3:], boxes[-3:], **options))
    rles = pyops.encode_rle(pasted)
    assert rles == pyops.paste_masks_rle(masks, boxes, **options)
    assert pyops.decode_rle(rles, backend.device).equal(pasted)
    assert_same(pyops.masks_to_boxes(pasted)[-3:], pyops.masks_to_boxes(pasted[-3:]))
    assert_same(pyops.mask_iou(pasted, pasted[-3:])[-3:], pyops.mask_iou(pasted[-3:], pasted[-3:]))
    del pasted

    def gradient(count):
        leaf = masks[-count:].clone().requires_grad_()
        images = pyops.paste_masks(leaf, boxes[-count:], threshold=None, **options)
        return torch.autograd.grad(images, leaf, images.detach())[0][-3:]

    assert_same(gradient(2020), gradient(3))
