"""Checkpoints as users save them."""

import argparse

import pytest
import torch
from torchvision.models import detection

from pyops.bench.cases import detectors
from pyops.io.images import read_photo, read_values
from pyops.io.weights import read_state_dict


@pytest.mark.parametrize("read", [read_photo, read_values, read_state_dict])
@pytest.mark.parametrize("content", [None, b"", b"<html>404</html>", b"PK\x03\x04cut"])
def test_a_wrong_file_is_named(read, content, tmp_path):
    if content is not None:
        (tmp_path / "mine").write_bytes(content)
    with pytest.raises(ValueError, match=r"mine (could not be read|is not a whole file)"):
        read(tmp_path / "mine")


def test_training_checkpoints(tmp_path):
    saved = {"model": {"module.weight": torch.ones(1)}, "args": argparse.Namespace(lr=1)}
    torch.save(saved, tmp_path / "checkpoint")
    assert read_state_dict(tmp_path / "checkpoint") == {"weight": torch.ones(1)}


def test_pickled_code_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": Payload()}, tmp_path / "checkpoint")
    with pytest.raises(ValueError, match="state_dict"):
        read_state_dict(tmp_path / "checkpoint")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["maskrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn_v2"])
def test_weights_of_either_version_and_any_class_count(name, tmp_path):
    state = getattr(detection, name)(weights_backbone=None, num_classes=3).state_dict()
    torch.save(state, tmp_path / "weights")
    torch.testing.assert_close(detectors.trained_model(tmp_path / "weights").state_dict(), state)


def test_weights_of_another_model(tmp_path):
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "weights")
    with pytest.raises(ValueError, match="does not hold torchvision's maskrcnn_resnet50_fpn"):
        detectors.trained_model(tmp_path / "weights")
