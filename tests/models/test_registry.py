"""Creating models by name, and the weights that checkpoints hold."""

import hashlib

import pytest
import torch

from pyops import models
from pyops.models import registry
from tests.models.generated import SEGMENTERS, create

DENSE = *SEGMENTERS, "deeppose", "heatmap_pose", "depth"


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
        if registry.lookup(name).is_ready in ("always", "with_checkpoint"):
            continue
        options = {key: own for key, own in needed.items() if key in registry.option_names(name)}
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
        "objectness": "ce9b213f",
        "rcnn": "3f2623ec",
        "sds": "c5fb6fc3",
    }
