"""The proposal methods on generated scenes."""

import json

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from pyops import models
from tests.models.generated import (
    outlines,
    scores,
)

cv2 = pytest.importorskip("cv2")
for module in "sklearn", "skimage", "hotcoco":
    pytest.importorskip(module)

ODD = [torch.rand(3, *size) for size in ((1, 1), (2, 700), (40, 33))] + [torch.zeros(3, 50, 50)]


def forest(path):
    """A structured forest of one stump, which marks an edge wherever the gradient is strong."""
    options = {
        "stride": 2,
        "shrinkNumber": 2,
        "patchSize": 32,
        "patchInnerSize": 16,
        "numberOfTrees": 1,
    }
    options |= {"numberOfGradientOrientations": 4, "numberOfTreesToEvaluate": 1}
    options |= {"regFeatureSmoothingRadius": 2, "ssFeatureSmoothingRadius": 8}
    options |= {"gradientNormalizationRadius": 4, "selfsimilarityGridSize": 5}
    centre = [16 * row + column for row in (7, 8) for column in (7, 8)]
    trees = {
        "childs": [2, 0, 0],
        "featureIds": [3 * 256 + 8 * 16 + 8, 0, 0],
        "thresholds": [0.3, 0.0, 0.0],
        "edgeBoundaries": [0, 0, 0, 64],
        "edgeBins": centre * 16,
    }
    path.write_text(json.dumps({"options": options} | {key: [own] for key, own in trees.items()}))
    return path


def objectness(folder):
    """A BING model whose filter is a frame, for windows of 64 pixels."""
    frame = np.pad(np.full((4, 4), -1, np.float32), 2, constant_values=1)
    parts = {"wS1": frame, "idx": np.int32([[14], [7]]), "wS2": np.float32([[1, 0], [0.1, 0]])}
    for colours in "MAXBGR", "HSV", "I":
        for part, values in parts.items():
            name = f"ObjNessB2W8{colours}"
            file = cv2.FileStorage(str(folder / f"{name}.{part}.yml.gz"), cv2.FILE_STORAGE_WRITE)
            file.write(name, values)
            file.release()
    return folder


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("selective_search", None),
        ("edge_boxes", lambda f: forest(f / "forest.json")),
        ("bing", objectness),
    ],
)
def test_proposals_hold_a_square(name, make, tmp_path, capfd):
    model = models.create(name, **({"model": make(tmp_path)} if make else {}))
    photo = torch.zeros(3, 200, 240)
    photo[0, 68:124, 100:156] = 1
    first, second = model.predict([photo, photo])
    assert first["boxes"].equal(second["boxes"])
    assert box_iou(first["boxes"][:30], torch.tensor([[100, 68, 156, 124.0]])).max() > 0.6
    assert all(len(own["boxes"]) for own in model.predict(ODD))
    assert capfd.readouterr().out == ""
    if make:
        with pytest.raises(ValueError, match="absent"):
            models.create(name, model=tmp_path / "absent")


def test_selective_search_for_quality_has_more_boxes():
    photo = torch.rand(3, 8, 8).kron(torch.ones(1, 8, 8))
    fast, fine = [
        models.create("selective_search", quality=own).predict([photo])[0] for own in (False, True)
    ]
    assert len(fine["boxes"]) > len(fast["boxes"])


def test_recall_against_the_number_of_proposals(tmp_path):
    rows = scores("selective_search", outlines(tmp_path))["classes"]
    recalls = [row["recall"] for row in rows]
    assert recalls == sorted(recalls)
    assert (recalls[0] <= 0.5, recalls[-1]) == (True, 1)
