"""SAM against transformers' own pipelines, on tiny configurations and on real weights."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from pyops import models
from pyops.io import rle
from pyops.io.images import read_photo
from tests.models.generated import failing, outlines, predicted, scores
from tests.network import require_hub

transformers = pytest.importorskip("transformers")
pytest.importorskip("hotcoco")

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def saved(folder, model, *processors):
    torch.manual_seed(0)
    for parameter in model.parameters():  # Some start so small that every mask would be noise.
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    for part in model, *processors:
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {
        f"{part}_{key}": own
        for part in ("encoder", "decoder")
        for key, own in [("layers", 1), ("ffn_dim", 16)]
    }
    labels = {0: "[red]", 1: "$\\green$"}
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=32, num_queries=10, id2label=labels, **sizes
    )
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 96})
    return saved(
        tmp_path_factory.mktemp("detr"), transformers.DetrForObjectDetection(config), processor
    )


@pytest.fixture(scope="module")
def sam(tmp_path_factory):
    config = transformers.SamConfig(
        vision_config=SMALL
        | {"image_size": 128, "output_channels": 32, "num_pos_feats": 16, "mlp_dim": 32},
        prompt_encoder_config={"hidden_size": 32, "image_size": 128},
        mask_decoder_config=SMALL | {"mlp_dim": 32, "iou_head_hidden_dim": 16},
    )
    processor = transformers.SamImageProcessor(
        size={"longest_edge": 128}, pad_size={"height": 128, "width": 128}
    )
    return saved(tmp_path_factory.mktemp("sam"), transformers.SamModel(config), processor)


PROMPTS = [
    {"points": [[[30.0, 20]], [[60, 40]]]},
    {"points": [[[30.0, 20], [5, 5]]], "positive": [[1, 0]]},
    {"boxes": [[10.0, 10, 40 + n, 50] for n in range(9)]},
    {"boxes": [[10.0, 10, 50, 50]], "points": [[[20.0, 20]]], "positive": [[0]]},
]


def assert_equals_processor(model, processor, photo, prompt):
    names = {"points": "input_points", "positive": "input_labels", "boxes": "input_boxes"}
    pixels = Image.fromarray((photo * 255).round().byte().permute(1, 2, 0).numpy())
    inputs = processor(
        pixels, **{names[key]: [own] for key, own in prompt.items()}, return_tensors="pt"
    )
    sizes = [inputs.pop(key) for key in ("original_sizes", "reshaped_input_sizes") if key in inputs]
    with torch.no_grad():
        answer = model.net(**inputs.to(torch.float32), multimask_output=list(prompt) == ["points"])
    masks = processor.post_process_masks(answer.pred_masks, *sizes)[0]
    expected = masks[range(len(masks)), answer.iou_scores[0].argmax(dim=1)]
    found = model.segment(
        model.embed(photo), **{key: torch.tensor(own) for key, own in prompt.items()}
    )
    assert 0.001 < expected.float().mean() < 0.999
    assert (found.masks != expected).float().mean() < 2e-3  # It rounds the prompts' scale.


@pytest.mark.parametrize("prompt", PROMPTS)
def test_sam_equals_its_processor(prompt, sam, detr):
    model = models.ready("sam", checkpoint=sam, detector=detr)
    assert_equals_processor(
        model, transformers.SamProcessor(model.processor), torch.rand(3, 57, 90), prompt
    )


def test_each_earlier_mask_goes_with_its_own_prompt(sam, detr):
    model = models.ready("sam", checkpoint=sam, detector=detr)
    embedding, boxes = (
        model.embed(torch.rand(3, 57, 90)),
        torch.tensor([[0.0, 0, 40, 40], [30, 9, 80, 50]]),
    )
    first = model.segment(embedding, boxes=boxes)
    for earlier in first.logits, first.masks:
        both = model.segment(embedding, boxes=boxes, masks=earlier)
        assert both.logits[1:].equal(
            model.segment(embedding, boxes=boxes[1:], masks=earlier[1:]).logits
        )
        assert not both.logits.allclose(first.logits)
    assert model.segment(embedding, masks=first.masks).masks.shape == (2, 57, 90)
    assert model.segment(embedding, boxes=boxes[:0]).masks.shape == (0, 57, 90)
    for wrong, message in [
        ({}, "needs points, boxes or masks"),
        ({"boxes": boxes, "points": torch.zeros(3, 1, 2)}, "for one N"),
        ({"points": torch.zeros(3, 2)}, "points must be finite and"),
        ({"points": torch.tensor([[[5.0, 58]]])}, "points must lie on the photo"),
        ({"boxes": boxes / 0}, "boxes must be finite"),
        ({"masks": first.masks[:, 1:]}, "masks must be bool"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.segment(embedding, **wrong)


def test_sams_commands(sam, detr, tmp_path):
    data, photo = outlines(tmp_path), tmp_path / "photos/0.png"
    options = f"--set=checkpoint={sam}", f"--set=detector={detr}"
    _, records = predicted("sam", tmp_path / "a", photo, *options, "--min-score=0")
    assert len(records) == 10
    assert {record["name"] for record in records} <= {"[red]", "$\\green$"}
    assert 0 <= scores("sam", data, *options)["scores"]["mask_ap"] < 0.5

    _, (first,) = predicted(
        "sam", tmp_path / "b", photo, *options, "--point=9,9", "--negative-point=50,50"
    )
    assert (np.asarray(Image.open(first["map"])) > 0).tolist() == rle.decode(
        first["segmentation"], (96, 96)
    ).tolist()
    _, records = predicted(
        "sam", tmp_path / "c", photo, *options, "--mask", first["map"], "--boxes", data[3]
    )
    assert [record["image_id"] for record in records] == [0, 0]
    assert [record["category_id"] for record in records] == [0, 7]
    overlay = np.asarray(Image.open(tmp_path / "b/sam-1/0.png.overlay.jpg"), int)
    assert overlay[9, 9] == pytest.approx([0, 220, 0], abs=30)
    assert overlay[50, 50] == pytest.approx([255, 30, 30], abs=30)
    for prompt, message in [
        ("--point=97,5", "the point 97,5 lies outside"),
        ("--box=-9,5,0,50", "the box -9,5,0,50 lies outside"),
        ("--negative-point=5,5", "needs a --point"),
    ]:
        assert message in failing("predict", "sam", photo, *options, prompt)
    assert "--point must be X,Y" in failing("predict", "sam", photo, "--point=1")
    assert "sam has no use for --text" in failing("predict", "sam", photo, "--text=a")
    assert "must be of SAM or SAM 2" in failing("predict", "sam", photo, f"--set=checkpoint={detr}")


def test_detr_and_sam_2_segment_a_real_photo(data):
    require_hub("facebook/sam2.1-hiera-tiny", "facebook/detr-resnet-50")
    model = models.ready("sam", checkpoint="facebook/sam2.1-hiera-tiny", min_score=0.9)
    photo = read_photo(data / "coco/val2017/000000006818.jpg")
    (found,) = model.predict([photo])
    objects = json.loads((data / "coco/annotations/instances_val2017.json").read_text())[
        "annotations"
    ]
    (toilet,) = [own for own in objects if own["image_id"] == 6818]
    ours = rle.decode(found["masks"][found["labels"].tolist().index(70)], photo.shape[1:])
    true = rle.decode(toilet["segmentation"], photo.shape[1:])
    assert (ours & true).sum() / (ours | true).sum() > 0.6
    assert model.names[69] == "toilet"
    assert_equals_processor(model, transformers.Sam2Processor(model.processor), photo, PROMPTS[1])
