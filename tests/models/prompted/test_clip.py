"""CLIP's labels and loss against transformers' own, on tiny configurations."""

import json
import math

import pytest
import torch
from PIL import Image

from pyops import models
from pyops.models.prompted import clip_task
from pyops.models.prompted.clip_data import CaptionedPhoto
from tests.models.generated import TINY, failing, outlines, predicted, scores

transformers = pytest.importorskip("transformers")


def test_clip_equals_transformers_pipeline(clip, tmp_path):
    data, path, texts = outlines(tmp_path), tmp_path / "photos/0.png", ["cat", "red square", "{x}"]
    pipeline = transformers.pipeline("zero-shot-image-classification", str(clip), device="cpu")

    def theirs(picture):
        found = pipeline(picture, candidate_labels=texts, hypothesis_template="a photo of a {}.")
        return {own["label"]: own["score"] for own in found}

    options = [f"--set=checkpoint={clip}", *[f"--text={text}" for text in texts]]
    _, (whole,) = predicted("clip", tmp_path / "a", path, *options)
    assert whole["scores"] == pytest.approx(theirs(Image.open(path)), abs=1e-4)
    _, (part,) = predicted("clip", tmp_path / "b", path, *options, "--box=30,20,50,52")
    assert part["scores"] == pytest.approx(
        theirs(Image.open(path).crop((24, 20, 56, 52))), abs=1e-4
    )
    assert part["scores"] != pytest.approx(whole["scores"], abs=1e-3)

    found = scores("clip", data, options[0])
    assert [row["boxes"] for row in found["classes"]] == [8, 8]
    assert found["baseline_scores"] == {"accuracy": 0.5, "mean": 0.5}
    assert "at least two labels" in failing("predict", "clip", path, *options[:2])


def test_clips_records_have_the_ids_of_its_choice_and_of_the_given_box(clip, tmp_path):
    images = [{"id": 7, "file_name": "a.png"}]
    categories = [{"id": 5, "name": "cat"}, {"id": 1, "name": "dog"}, {"id": 3, "name": "thing"}]
    box = {"id": 1, "image_id": 7, "category_id": 3, "bbox": [2, 2, 20, 20]}
    boxes, photo = tmp_path / "boxes.json", tmp_path / "a.png"
    boxes.write_text(json.dumps({"images": images, "categories": categories, "annotations": [box]}))
    Image.new("RGB", (32, 32)).save(photo)

    def record(*texts):
        options = {"model_options": {"checkpoint": str(clip)}, "output": tmp_path / "results"}
        return models.predict("clip", photo, text=texts, boxes=boxes, **options).records[0]

    found = record("Dog", "cat")
    assert found["category_id"] == {"Dog": 1, "cat": 5}[found["name"]]
    assert (found["image_id"], found["given_category_id"]) == (7, 3)
    assert record("hat", "bus")["category_id"] not in (1, 3, 5)


def test_the_loss_of_distinct_captions_and_its_gradients_equal_transformers(clip):
    model, captions = models.create("clip", checkpoint=clip), ["cat", "a red square", "dog"]
    pixels = torch.randint(256, (3, 3, 40, 48), dtype=torch.uint8)
    loss = model.loss({"photo": pixels / 255, "caption": captions}).mean()
    peer = transformers.CLIPModel.from_pretrained(clip)
    processor = transformers.CLIPProcessor.from_pretrained(clip)
    inputs = processor(text=captions, images=list(pixels), padding=True, return_tensors="pt")
    expected = peer(**inputs, return_loss=True).loss
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        torch.autograd.grad(loss, list(model.parameters())),
        torch.autograd.grad(expected, list(peer.parameters())),
        atol=1e-4,
        rtol=1e-4,
    )


def test_captions_with_the_same_tokens_are_equal(bert):
    model = models.create("clip", text_encoder=bert, size=64, **TINY).train()
    long = "red " * 20

    def loss(*captions):
        return model.loss({"photo": torch.rand(2, 3, 64, 64), "caption": captions}).mean()

    assert loss("a red square", "A  Red square") == loss(long + "blue", long + "green") == 0
    assert loss("a red square", "a blue square") > 0
    with pytest.raises(ValueError, match="a text for each of 2 photos"):
        loss("red")


def test_padding_and_training_mode_do_not_change_a_captions_embedding(bert):
    model = models.create("clip", text_encoder=bert, **TINY).train()
    together = model.embed_captions(["red", "a photo of a blue square"] * 20)
    torch.testing.assert_close(together[::2], model.embed_captions(["red"]).expand(20, -1))


def test_a_temperature_at_its_bound_still_learns(clip):
    model = models.create("clip", checkpoint=clip)
    scale = model.encoders.logit_scale
    scale.data.fill_(5)
    model.loss({"photo": torch.rand(2, 3, 32, 32), "caption": ["a", "b"]}).mean().backward()
    assert scale.item() == pytest.approx(math.log(100))
    assert scale.grad != 0


@pytest.mark.parametrize("backbone", ["test_resnet", "test_vit", "test_efficientnet"])
def test_a_backbone_sees_the_centre_square_or_the_square_round_a_box(backbone, bert):
    options = {"backbone": backbone, "text_encoder": bert, "size": 64, "pretrained": False}
    model, photo = models.create("clip", **options).eval(), torch.rand(3, 64, 96)
    expected = model.embed_photo(photo[:, :, 16:80])
    torch.testing.assert_close(model.embed_photo(photo), expected)
    torch.testing.assert_close(model.embed_photo(photo, torch.tensor([[40, 0, 56, 64]])), expected)
    assert model.predict([photo], ["red", "blue"], [torch.zeros(0, 4)])[0].shape == (0, 2)


def test_retrieval_scores(tmp_path):
    class Model:
        """A photo's embedding is its colour, and a caption's the colour that it names."""

        device = "cpu"

        def embed_photo(self, photo):
            return photo[None, :, 0, 0]

        def embed_captions(self, captions):
            colours = {"red": [1.0, 0, 0], "green": [0, 1.0, 0], "dark": [0.1, 0.2, 0.3]}
            return torch.tensor([colours[caption] for caption in captions])

    samples = []
    for colour, *captions in [("red", "red"), ("lime", "green", "dark"), ("blue", "green")]:
        Image.new("RGB", (4, 4), colour).save(tmp_path / f"{colour}.png")
        samples.append(CaptionedPhoto(tmp_path / f"{colour}.png", captions))
    report = clip_task.evaluate(None, Model(), samples)
    # The blue photo and "dark" choose each other, and are no pair.
    assert list(report.scores.values()) == [2 / 3, 1, 2 / 3, 1]
    assert list(report.baseline_scores.values()) == [2 / 3, 1, 2 / 3, 1]
    samples[2] = samples[2]._replace(captions=["dark"])
    samples[1] = samples[1]._replace(captions=["green"])
    report = clip_task.evaluate(None, Model(), samples)
    assert list(report.scores.values()) == [1, 1, 1, 1]
    assert list(report.baseline_scores.values()) == [1 / 3, 1, 1 / 3, 1]


def test_wrong_options(clip, bert):
    for options, message in [
        ({"checkpoint": bert}, "must be of CLIP, and .* is a bert"),
        ({"checkpoint": clip, **TINY}, "set only one of the two"),
        ({"text_encoder": bert}, "set backbone too"),
        ({"text_encoder": clip, **TINY}, "must be an encoder like BERT"),
        ({"text_encoder": bert, "size": 50, **TINY}, "multiple of 32"),
        ({"text_encoder": bert, **TINY}, "clip has not been trained"),
        ({"checkpoint": clip, "pretrained": False}, "clip has not been trained"),
    ]:
        with pytest.raises(ValueError, match=message):
            models.ready("clip", **options)
    with pytest.raises(ValueError, match="CLIP reads 77 tokens"):
        models.create("clip", checkpoint=clip).embed_texts(["a " * 80])
