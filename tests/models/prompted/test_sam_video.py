"""`sam_video` against transformers' own session on a tiny random model, and its commands."""

import itertools
import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import pyops
from pyops import models
from pyops.io import rle
from pyops.models import ObjectPrompt
from pyops.models.prompted.attention import blocked_attention
from tests.cli.test_commands import pyops as command
from tests.models.generated import failing, predicted, scores
from tests.models.prompted.test_pretrained import saved, transformers
from tests.videos import decode, moving_squares, save_video, set_display_matrix

FRAMES = moving_squares(12)
PHOTOS = torch.from_numpy(FRAMES).permute(0, 3, 1, 2) / 255
RED, GREEN = (255, 0, 0), (0, 255, 0)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """It remembers two recent frames, and has pointers to four."""
    backbone = transformers.Sam2HieraDetConfig(
        hidden_size=8,
        image_size=[64, 64],
        blocks_per_stage=[1, 1, 1, 1],
        embed_dim_per_stage=[8, 16, 32, 64],
        num_attention_heads_per_stage=[1, 1, 1, 1],
        window_size_per_stage=[4, 4, 4, 2],
        global_attention_blocks=[],
    )
    vision = transformers.Sam2VisionConfig(
        backbone_config=backbone,
        backbone_channel_list=[64, 32, 16, 8],
        backbone_feature_sizes=[[16, 16], [8, 8], [4, 4]],
        fpn_hidden_size=128,
    )
    config = transformers.Sam2VideoConfig(
        vision_config=vision,
        prompt_encoder_config={"hidden_size": 128, "image_size": 64},
        mask_decoder_config={"hidden_size": 128, "mlp_dim": 32, "num_attention_heads": 2}
        | {"num_hidden_layers": 1, "iou_head_hidden_dim": 16},
        image_size=64,
        num_maskmem=3,
        max_object_pointers_in_encoder=5,
        memory_attention_hidden_size=128,
        memory_attention_num_layers=1,
        memory_attention_feed_forward_hidden_size=32,
        memory_attention_rope_feat_sizes=[4, 4],
        memory_encoder_hidden_size=128,
        mask_downsampler_embed_dim=128,
        memory_fuser_embed_dim=128,
        memory_fuser_intermediate_dim=32,
        memory_fuser_num_layers=1,
    )
    net = transformers.Sam2VideoModel(config)
    torch.nn.init.constant_(net.mask_decoder.pred_obj_score_head.proj_out.bias, 5)  # In view.
    processor = transformers.Sam2ImageProcessor(size={"height": 64, "width": 64})
    return saved(tmp_path_factory.mktemp("sam_video"), net, processor)


@pytest.fixture(scope="module")
def model(checkpoint):
    return models.ready("sam_video", checkpoint=checkpoint)


def is_colour(photos, colour):
    return (photos * 255 - torch.tensor(colour)[:, None, None]).abs().amax(dim=-3) < 90


MASK = is_colour(PHOTOS[0], GREEN)
PROMPTS = {
    7: ObjectPrompt(box=(4, 4, 20, 20), negative_points=[(5, 6)]),
    3: ObjectPrompt(points=[(50, 10)]),
    5: ObjectPrompt(mask=MASK),
}


@pytest.mark.parametrize("reverse", [False, True])
def test_masks_equal_those_of_a_session_that_keeps_everything(model, reverse):
    video_processor = transformers.Sam2VideoVideoProcessor(size=model.processor.size)
    processor = transformers.Sam2VideoProcessor(model.processor, video_processor)
    session = processor.init_video_session(video=list(FRAMES))
    first = 11 if reverse else 0
    for object_id, inputs in [
        (7, {"input_boxes": [[[4, 4, 20, 20]]], "input_points": [[[[5, 6]]]]}),
        (3, {"input_points": [[[[50, 10]]]]}),
        (5, {"input_masks": MASK}),
    ]:
        labels = {"input_labels": [[[int(object_id == 3)]]]} if "input_points" in inputs else {}
        processor.add_inputs_to_inference_session(session, first, object_id, **inputs, **labels)
    session.obj_with_new_inputs = [7, 3, 5]
    answers = model.net.propagate_in_video_iterator(session, first, reverse=reverse)
    found = model.predict(PHOTOS.flip(0) if reverse else PHOTOS, PROMPTS)
    for tracked, answer in zip(found, answers, strict=True):
        assert tracked.ids == answer.object_ids
        torch.testing.assert_close(tracked.logits, answer.pred_masks[:, 0], atol=1e-5, rtol=0)
        (masks,) = processor.post_process_masks([answer.pred_masks], [(48, 64)])
        assert 0.01 < masks.float().mean() < 0.99
        assert tracked.masks().equal(masks[:, 0])
        assert pyops.decode_rle(tracked.rles()).equal(masks[:, 0])


def held(value):
    """The bytes of all tensors, and one for each other entry, that `value` holds."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes()
    if type(value).__name__.startswith("Sam2Video"):
        return held(vars(value))
    if isinstance(value, dict | list):
        return sum(
            1 + held(item) for item in (value.values() if isinstance(value, dict) else value)
        )
    return 0


def test_memory_is_flat_and_frames_are_taken_one_at_a_time(model, monkeypatch):
    def sizes():
        frames = iter(PHOTOS)
        results, found = model.predict(frames, {1: PROMPTS[3]}), []
        for _ in itertools.islice(results, 10):
            found.append(held(results.gi_frame.f_locals["gen"].gi_frame.f_locals["session"]))
        assert len(list(frames)) == 2
        return found

    assert len(set(sizes()[4:])) == 1
    monkeypatch.setattr(model, "_forget", lambda *_: None)
    assert min(np.diff(sizes())) > 64 * 64 * 3 * 4


def test_wrong_prompts_and_frames(model):
    for prompt, message in [
        ({}, "needs a box, a point"),
        ({"negative_points": [(1, 1)]}, "needs a box, a point"),
        ({"box": (9, 1, 2, 5)}, "with x1 < x2"),
        ({"points": (3, 4)}, r"a list of \(x, y\)"),
        ({"points": [(3, float("nan"))]}, "finite"),
        ({"points": [(3, 49)]}, "3,49 lies outside the frame, which is 64 x 48"),
        ({"mask": MASK, "points": [(1, 1)]}, "takes no box or points"),
        ({"mask": MASK[1:]}, r"of shape \[48, 64\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            next(model.predict(PHOTOS, {1: ObjectPrompt(**prompt)}))
    with pytest.raises(ValueError, match="at least one object"):
        next(model.predict(PHOTOS, {}))
    with pytest.raises(ValueError, match="and frame 1 is"):
        list(model.predict([PHOTOS[0], PHOTOS[1, :, 1:]], PROMPTS))


def test_bfloat16_is_close_and_leaves_the_callers_code_alone(model, checkpoint):
    quick = models.ready("sam_video", checkpoint=checkpoint, bfloat16=True)
    for pair in zip(
        *[net.predict(PHOTOS[:2], {1: PROMPTS[5]}) for net in (model, quick)], strict=True
    ):
        assert not torch.is_autocast_enabled("cpu")
        assert not torch.is_inference_mode_enabled()
        assert (pair[0].masks() == pair[1].masks()).float().mean() > 0.9
    assert not pair[0].logits.equal(pair[1].logits)


def test_blocked_attention_equals_torchs():
    query, key, value = [torch.randn(2, 3, length, 16) for length in (300, 1024, 1024)]
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, scale=0.4)
    found, _ = blocked_attention(None, query, key, value, None, scaling=0.4)
    torch.testing.assert_close(found.float(), expected.transpose(1, 2), atol=0.05, rtol=0.02)


def save_frames(folder, frames=FRAMES):
    folder.mkdir(parents=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{number}.png")
    return folder


def masks_of(record):
    return torch.stack(
        [rle.decode(o["segmentation"], o["segmentation"]["size"]) for o in record["objects"]]
    )


def test_the_command_follows_both_ways_from_the_prompted_frame(model, checkpoint, tmp_path):
    frames = save_frames(tmp_path / "frames")
    options = "--box=4,4,20,20", "--negative-point=5,6", "--point=50,10,3", "--prompt-frame=9"
    folder, records = predicted(
        "sam_video",
        tmp_path / "out",
        frames,
        *options,
        "--frames=7:11",
        f"--set=checkpoint={checkpoint}",
    )
    prompts = {1: PROMPTS[7], 3: PROMPTS[3]}
    earlier = list(model.predict(PHOTOS[[9, 8, 7]], prompts))[:0:-1]
    expected = [*earlier, *model.predict(PHOTOS[9:11], prompts)]
    for number, record, tracked in zip(range(7, 11), records, expected, strict=True):
        assert (record["frame"], record["file_name"]) == (number, str(frames / f"{number}.png"))
        assert masks_of(record).equal(tracked.masks())
        assert [found["id"] for found in record["objects"]] == [1, 3]
        for found in record["objects"]:
            assert found["bbox"] == rle.bbox(found["segmentation"], (48, 64))
            assert found["area"] == rle.area(found["segmentation"], (48, 64))
    assert sorted(path.name for path in folder.glob("[!.]*")) == ["overlay.mp4", "results.json"]
    assert decode(folder / "overlay.mp4")[0] == pytest.approx([0, 0.1, 0.2, 0.3])


@pytest.fixture
def by_colour(model, monkeypatch):
    """In place of the network, a tracker of the colour at each prompt."""
    from pyops.models.prompted.sam_video import Tracked

    def centre(prompt):
        if prompt.mask is not None:
            return prompt.mask.nonzero().float().mean(dim=0).flip(0).int()
        return torch.tensor(prompt.box or prompt.points[0]).float().view(-1, 2).mean(dim=0).int()

    def predict(self, frames, prompts):
        colours = []
        for frame in frames:
            centres = map(centre, prompts.values())
            colours = colours or [(frame[:, y, x] * 255).tolist() for x, y in centres]
            masks = torch.stack([is_colour(frame, colour) for colour in colours])
            yield Tracked(
                list(prompts), masks.float() - 0.5, masks.any(dim=(1, 2)).float(), frame.shape[1:]
            )

    monkeypatch.setattr(type(model), "predict", predict)
    monkeypatch.setattr(models.registry, "ready", lambda *_, **__: model)


def test_a_phones_video_with_an_object_that_is_hidden_for_a_while(by_colour, tmp_path):
    frames = FRAMES[:4].copy()
    frames[2, :, :40] = 64
    frames = frames.repeat(4, axis=1).repeat(4, axis=2)
    path = save_video(
        tmp_path / "a.mov", np.rot90(frames, axes=(1, 2)).copy(), times=[0, 20, 300, 340], bf="0"
    )
    set_display_matrix(path, 0, 1, -1, 0)
    points = [(40, 40, 1), (210, 40, 2)]
    results = models.predict("sam_video", path, point=points, output=tmp_path, log=len)
    assert list(results.records) == json.loads((results.folder / "results.json").read_text())
    assert [record["time"] for record in results.records] == [0, 0.02, 0.3, 0.34]
    red, green = zip(*[record["objects"] for record in results.records], strict=True)
    assert [found["bbox"][0] for found in red] == pytest.approx([16, 24, 0, 40], abs=2)
    assert (red[2]["area"], red[2]["bbox"]) == (0, [0, 0, 0, 0])
    assert [found["bbox"][1] for found in green] == pytest.approx([16, 24, 32, 40], abs=2)

    times, overlay = decode(results.folder / "overlay.mp4")
    assert times == pytest.approx([0, 0.02, 0.3, 0.34])
    for picture in overlay:  # The second object's orange, also while the first is hidden.
        assert picture[70, 215].tolist() == pytest.approx([140, 185, 8], abs=12)
    assert overlay[2, 3, 3].tolist() == pytest.approx([64] * 3, abs=6)
    again = models.predict("sam_video", path, point=(40, 40), frames=":1", output=tmp_path, log=len)
    assert (results.folder.name, again.folder.name) == ("sam_video-1", "sam_video-2")


def test_each_value_of_a_mask_is_an_object(by_colour, tmp_path):
    frames, mask = save_frames(tmp_path / "frames", FRAMES[:2]), tmp_path / "mask.png"
    Image.fromarray((9 * is_colour(PHOTOS[0], RED) + 4 * MASK).byte().numpy()).save(mask)
    _, records = predicted("sam_video", tmp_path / "out", frames, "--mask", mask, "--box=0,30,9,40")
    assert [found["id"] for found in records[1]["objects"]] == [1, 2, 3]
    assert masks_of(records[1])[0].equal(is_colour(PHOTOS[1], GREEN))
    assert masks_of(records[1])[1].equal(is_colour(PHOTOS[1], RED))
    Image.new("L", (64, 48)).save(mask)
    assert "has no object" in failing("predict", "sam_video", frames, "--mask", mask)


def test_an_interrupted_run_keeps_what_it_finished(by_colour, model, tmp_path, monkeypatch):
    frames, folder = save_frames(tmp_path / "frames"), tmp_path / "sam_video-1"
    predict, journal = type(model).predict, []

    def interrupted(self, photos, prompts):
        for tracked in predict(self, photos, prompts):
            journal[:] = (folder / "unfinished.jsonl").read_text().splitlines()
            if len(journal) == 5:
                raise KeyboardInterrupt
            yield tracked

    monkeypatch.setattr(type(model), "predict", interrupted)
    with pytest.raises(KeyboardInterrupt):
        models.predict(
            "sam_video", frames, point=(30, 10), prompt_frame=9, output=tmp_path, log=len
        )
    assert [json.loads(line)["frame"] for line in journal] == [9, 10, 11, 8, 7]
    records = json.loads((folder / "results.json").read_text())
    assert [record["frame"] for record in records] == [7, 8, 9, 10, 11]
    assert len(decode(folder / "overlay.mp4")[0]) == 5


def test_an_unreadable_frame_is_named_and_passed_over(by_colour, tmp_path):
    frames = save_frames(tmp_path / "frames", FRAMES[:4])
    (frames / "2.png").write_bytes((frames / "2.png").read_bytes()[:90])
    done = command("predict", "sam_video", frames, "--point=9,9", "--output", tmp_path)
    assert (done.exit_code, done.stderr.count("2.png could not be read")) == (1, 1)
    records = json.loads((tmp_path / "sam_video-1/results.json").read_text())
    assert [record["frame"] for record in records] == [0, 1, 3]
    refusal = failing("predict", "sam_video", frames, "--point=9,9", "--prompt-frame=2")
    assert "2.png could not be read" in refusal


@pytest.mark.slow
def test_a_long_video_leaves_nothing_behind_for_each_frame(by_colour, model, tmp_path, monkeypatch):
    predict, counts = type(model).predict, []

    def counting(self, photos, prompts):
        for number, tracked in enumerate(predict(self, photos, prompts)):
            if number in (17, 81):
                counts.append(sys.getallocatedblocks())
            yield tracked

    monkeypatch.setattr(type(model), "predict", counting)
    path = save_video(tmp_path / "a.mp4", moving_squares(164), g="16")
    models.predict("sam_video", path, point=(30, 12), prompt_frame=82, output=tmp_path, log=len)
    # Forwards and backwards. Each record that was kept would take more than 10 blocks.
    assert counts[1] - counts[0] < 5 * 64
    assert counts[3] - counts[2] < 5 * 64


def test_wrong_options_are_refused_before_the_model_is_loaded(tmp_path):
    frames = save_frames(tmp_path / "frames", FRAMES[:3])
    boxes = "--box=1,1,9,9", "--box=2,2,9,9"
    for options, message in [
        ([], "say what to follow"),
        (["--point=65,5"], "the point 65,5 lies outside"),
        (["--point=5"], "--point must be X,Y"),
        (["--point=5,5,1.5"], "ID must be a whole number"),
        ([*boxes, "--point=5,5"], "must name its own, as X,Y,ID"),
        ([*boxes, "--negative-point=5,5,3"], "object 3: an object needs a box"),
        ([*boxes, "--prompt-frame=3"], "--prompt-frame must be from 0 to 2, got 3"),
        ([*boxes, "--frames=5:"], "has 3 frames, and none in 5:"),
        ([*boxes, "--frames=-2:"], "--frames must be START:STOP"),
        ([*boxes, "--text=a"], "sam_video has no use for --text"),
    ]:
        absent = "--set=checkpoint=/absent/model", "--output", tmp_path / "out"
        assert message in failing("predict", "sam_video", frames, *options, *absent)
    assert not (tmp_path / "out").exists()
    assert "sam has no use for --frames" in failing("predict", "sam", frames, "--frames=:2")
    assert "sam_video needs no training" in failing(
        "train", "sam_video", "--images", frames, "--labels", frames
    )


@pytest.mark.parametrize("prompt", ["box", "point", "mask"])
def test_eval_scores_each_folder_as_a_video(prompt, by_colour, tmp_path):
    maps = (is_colour(PHOTOS, RED) + 2 * is_colour(PHOTOS, GREEN)).byte().numpy()
    maps[1, 4:12, 6:22] = 255  # Half of the red square is not labelled.
    maps[2, 4:12, 8:24] = 0  # Half of it is labelled as background.
    for name, part in ("a", slice(3)), ("b", slice(3, 5)):
        save_frames(tmp_path / "frames" / name, FRAMES[part])
        save_frames(tmp_path / "maps" / name, maps[part])
    data = ["--images", tmp_path / "frames", "--labels", tmp_path / "maps", f"--prompt={prompt}"]
    found = scores("sam_video", data, "--class-names=ground,red,green")
    ious = {"a/red": (1 + 1 / 2) / 2, "a/green": 1, "b/red": 1, "b/green": 1}
    assert {row["name"]: row["iou"] for row in found["classes"]} == ious
    # A square of 16 pixels moves by 2 in each frame.
    assert found["classes"][1]["baseline_iou"] == pytest.approx((14 / 18 + 12 / 20) / 2)
    assert found["scores"] == {"mean_iou": sum(ious.values()) / 4}
    found = scores("sam_video", data, "--follow=2", "--items=3:")
    assert found["baseline_scores"] == pytest.approx({"mean_iou": 14 / 18})
    assert [row["name"] for row in found["classes"]] == ["2"]
    assert "--follow 9 is not a label" in failing(
        "eval", "sam_video", *data, "--follow=9", "--follow=1"
    )
    assert "has one frame" in failing("eval", "sam_video", *data, "--items=:4")
