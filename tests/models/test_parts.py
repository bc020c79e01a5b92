"""What is particular to each model, against independent references."""

import hashlib

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from tests.models.generated import TINY  # isort: skip

import timm

from pyops import models
from pyops.models.depth import depth_loss
from pyops.models.unet import border_weights

SEGMENTERS = "fcn", "unet", "segnet", "sliding_classifier"
DENSE = *SEGMENTERS, "deeppose", "heatmap_pose", "depth"


def create(name, **options):
    return models.create(
        name, **TINY | ({"num_classes": 3} if name in SEGMENTERS else {}) | options
    )


@pytest.mark.parametrize("stride", [8, 16, 32])
def test_fcn_fuses_down_to_its_stride(stride):
    model, photos = create("fcn", stride=stride), torch.rand(2, 3, 64, 96)
    for index, layer in enumerate(model.scores):
        torch.nn.init.constant_(layer.bias, 10**index)
    expected = torch.full((2, 3, 64 // stride, 96 // stride), {8: 111.0, 16: 11.0, 32: 1.0}[stride])
    torch.testing.assert_close(model(photos), expected)
    assert model.predict(photos).shape == (2, 64, 96)


def test_the_sliding_classifiers_centre_is_the_classifier():
    torch.manual_seed(1)
    model = models.create("sliding_classifier", window=96, **TINY).eval()
    torch.manual_seed(1)
    classifier, photo = timm.create_model(TINY["backbone"]).eval(), torch.rand(1, 3, 96, 96)
    torch.testing.assert_close(
        model(photo)[..., 1, 1], classifier(model.backbone.normalised(photo))
    )
    assert model(torch.rand(1, 3, 160, 320)).shape == (1, 1000, 5, 10)


def test_border_weights_against_every_distance():
    objects = torch.zeros(40, 70, dtype=torch.int64)
    boxes = [(2, 12, 2, 12, 1), (2, 12, 14, 30, 1), (12, 20, 5, 25, 2), (33, 40, 60, 70, 1)]
    for top, bottom, left, right, value in boxes:
        objects[top:bottom, left:right] = value
    pixels = np.argwhere(np.ones((40, 70)))
    members = [
        np.mgrid[top:bottom, left:right].reshape(2, -1).T for top, bottom, left, right, _ in boxes
    ]
    two = np.sort([cdist(pixels, own).min(axis=1) for own in members], axis=0)[:2].sum(axis=0)
    np.testing.assert_allclose(
        border_weights(objects, 3).flatten(), np.exp(-(two**2) / 18), atol=4e-6
    )
    assert not border_weights(objects == 2, 3).any()


def test_the_loss_weighs_pixels_by_class_and_border():
    model = create("unet").eval()
    model.class_weights.copy_(torch.tensor([1, 2, 4.0]))
    labels, photo = (
        torch.randint(-1, 3, (8, 8)).kron(torch.ones(8, 8, dtype=torch.int64)),
        torch.rand(3, 64, 64),
    )
    example = model.prepare({"photo": photo, "labels": labels, "objects": labels})
    weight = (2.0**labels + 10 * border_weights(labels, 5)) * (labels >= 0)
    logits = torch.nn.functional.interpolate(model(photo[None]), 64, mode="bilinear")
    losses = torch.nn.functional.cross_entropy(
        logits, labels[None], ignore_index=-1, reduction="none"
    )
    loss = model.loss({key: own[None] for key, own in example.items()})
    torch.testing.assert_close(loss.mean(), (losses * weight).sum() / weight.sum())


@pytest.mark.parametrize(
    ("kind", "free", "bound"),
    [
        ("l1", (1, 0), (2, 0)),
        ("scale_invariant", (3, 0), (1, 2)),
        ("scale_shift_invariant", (3, 2), (-1, 9)),
    ],
)
def test_depth_losses_ignore_missing_depth_and_what_they_leave_free(kind, free, bound):
    truth = torch.rand(3, 9, 9) + 1
    target = truth.clone()
    target[0, 0, :4], target[2] = torch.tensor([0, -1, torch.nan, torch.inf]), 0
    assert depth_loss(kind, truth * free[0] + free[1], target).mean() < 1e-5
    wrong = (truth * bound[0] + bound[1]).requires_grad_()
    loss = depth_loss(kind, wrong, target)
    assert (loss.mean() > 0.005, loss.weight) == (True, 2 * 81 - 4)
    (gradient,) = torch.autograd.grad(loss.mean(), wrong)
    assert gradient.isfinite().all()
    assert not gradient[2].any()
    assert not gradient[0, 0, :4].any()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vgg", {}, "must be one of fcn, unet"),
        ("fcn", {"strides": 8}, "fcn takes num_classes, stride, .* 'strides'"),
        ("fcn", {"stride": 4}, "stride must be one of 8, 16, 32, got 4"),
        ("unet", {"backbone": "absent"}, "timm could not give the backbone 'absent'"),
        ("unet", {"sigma": "wide"}, "unet: an option has the wrong type"),
        ("unet", {"pretrained": "no"}, "unet: an option has the wrong type"),
        ("segnet", {"backbone": "test_efficientnet"}, "one of timm's ResNets"),
        ("sliding_classifier", {"window": 64}, "odd multiple of 32"),
        ("sliding_classifier", {"backbone": "test_convnext"}, "a mean and one linear layer"),
    ],
)
def test_wrong_options(name, options, message):
    with pytest.raises(ValueError, match=message):
        create(name, **options)


@pytest.mark.parametrize("name", DENSE)
def test_wrong_photos(name):
    with pytest.raises(ValueError, match=r"multiples of 32, got .* \[1, 3, 70, 64\]"):
        create(name)(torch.rand(1, 3, 70, 64))


def test_format_1_has_these_weights():
    """Users' checkpoints must always open. To change this, raise FORMAT and upgrade older ones."""
    pytest.importorskip("cv2")
    digests = {}
    needed = {"num_classes": 1, "num_stuff": 2, "backbone": "resnet18", "pretrained": False}
    for name in models.available():
        if models.model_class(name).is_ready:
            continue
        options = {key: own for key, own in needed.items() if key in models.option_names(name)}
        made = (
            create(name, backbone="resnet18") if name in DENSE else models.create(name, **options)
        )
        state = made.state_dict()
        layout = repr([(key, list(value.shape)) for key, value in state.items()])
        digests[name] = hashlib.sha256(layout.encode()).hexdigest()[:8]
    assert digests == {
        "fcn": "ea4e96d8",
        "unet": "68fc8b08",
        "segnet": "b4790112",
        "sliding_classifier": "59cdcb95",
        "deeppose": "79473e61",
        "heatmap_pose": "a61fb32d",
        "depth": "2b26ffda",
        "fast_rcnn": "9a7a4625",
        "faster_rcnn": "03636785",
        "mask_rcnn": "e42ddf70",
        "keypoint_rcnn": "9f89ff68",
        "ssd": "30c8aa27",
        "yolo": "e9f8348f",
        "centernet": "0e0e061f",
        "panoptic": "75dc86eb",
        "hog_svm": "4b96a639",
        "dpm": "6a8fe066",
        "linemod": "94e10167",
        "rcnn": "3f2623ec",
        "sds": "c5fb6fc3",
    }
