import numpy as np
import pytest
import torch
from PIL import Image

import pyops
from tests.helpers import Recorder, assert_same

torchmetrics = pytest.importorskip("torchmetrics")


def test_camvid_against_scikit_learn(backend, data):
    sklearn = pytest.importorskip("sklearn.metrics")
    paths = sorted((data / "camvid/valannot").glob("*.png"))[:: 25 if backend.name != "cpu" else 5]
    frames = torch.from_numpy(np.stack([Image.open(path) for path in paths]))
    # A later frame of the drive stands in for a prediction.
    targets, predictions = frames[:-1], frames[1:] % 11
    metric = pyops.metrics.MeanIoU(11, ignore_index=11).to(backend.device)
    for batch in zip(backend(predictions).split(3), backend(targets).split(3), strict=True):
        metric.update(*batch)
    scores, pairs = (
        metric.scores(),
        (targets[targets != 11].numpy(), predictions[targets != 11].numpy()),
    )
    assert scores.matrix.tolist() == sklearn.confusion_matrix(*pairs).tolist()
    assert scores.iou.tolist() == pytest.approx(sklearn.jaccard_score(*pairs, average=None))
    assert scores.dice.tolist() == pytest.approx(sklearn.f1_score(*pairs, average=None))
    assert scores.pixel_accuracy.item() == pytest.approx(sklearn.accuracy_score(*pairs))
    assert metric.compute().item() == pytest.approx(scores.iou.mean().item())


@pytest.mark.parametrize(
    ("preds", "target", "ignore_index", "expected"),
    [
        ([0, 1], [0, 1], None, [1, 1, torch.nan]),  # Absent.
        ([0, 2], [0, 0], None, [0.5, torch.nan, 0]),  # Only predicted.
        ([0, 1, 1, 2], [1, 1, 0, 2], 0, [torch.nan, 0.5, 1]),  # Ignored, yet predicted.
        ([0], [255], 255, [torch.nan] * 3),
    ],
)
def test_absent_and_ignored_classes(preds, target, ignore_index, expected):
    metric, expected = pyops.metrics.MeanIoU(3, ignore_index), torch.tensor(expected)
    metric.update(torch.tensor(preds), torch.tensor(target))
    assert_same(metric.scores().iou, expected)
    assert_same(metric.compute(), expected.nanmean().nan_to_num())


def batch(seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(2, 4, 5, 6, generator=generator), torch.randint(
        4, (2, 9, 13), generator=generator
    )


def mean_iou(*seeds):
    matrices = [pyops.confusion_matrix(*batch(seed), 4) for seed in seeds]
    return pyops.iou(sum(matrices)).nanmean()


def test_resized_logits_give_the_confusion_matrix_of_the_op():
    metric = pyops.metrics.MeanIoU(4)
    for seed in range(3):
        assert_same(metric(*batch(seed)), mean_iou(seed))
        assert_same(metric.compute(), mean_iou(*range(seed + 1)))


def test_a_call_on_a_compute_group_counts_the_batch_once():
    collection = torchmetrics.MetricCollection({name: pyops.metrics.MeanIoU(2) for name in "ab"})
    labels = torch.tensor([0, 1])
    collection.update(labels, labels)
    collection(1 - labels, labels)
    assert collection.compute() == pytest.approx({"a": 1 / 3, "b": 1 / 3})


def test_update_and_forward_read_nothing_back(backend):
    metric, tensors = pyops.metrics.MeanIoU(4, 0).to(backend.device), backend(*batch(0))
    with Recorder() as recorder:
        metric.update(*tensors)
        metric(*tensors)
    names = {operator.name() for operator, _ in recorder.calls}
    assert "pyops::confusion_counts" in names
    assert not names & {"aten::_local_scalar_dense", "aten::nonzero", "aten::is_nonzero"}


@pytest.mark.backends("emulated", "cuda")
def test_compute_raises_a_latched_label_until_reset(backend):
    metric = pyops.metrics.MeanIoU(2).to(backend.device)
    metric.update(*backend(torch.tensor([0, 1]), torch.tensor([0, 9])))
    with pytest.raises(ValueError, match=r"target at flat index 1 .* got 9"):
        metric.compute()
    with pytest.raises(ValueError, match="got 1 pixels"):
        metric.compute()
    metric.reset()
    assert metric.scores().mean_iou == 0


def test_wrong_arguments():
    with pytest.raises(ValueError, match="num_classes must be from 1"):
        pyops.metrics.MeanIoU(0)
    with pytest.raises(ValueError, match="preds must be on cpu like the metric, got meta"):
        pyops.metrics.MeanIoU(4).update(*[tensor.to("meta") for tensor in batch(0)])
