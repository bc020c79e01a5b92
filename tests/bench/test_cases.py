"""The cases' builders at small sizes, and the checks that stand before every ratio."""

import os
import sys
import time
from functools import cache, lru_cache, partial
from importlib.util import find_spec

import pytest
import torch

from pyops.bench import cases, measure, results
from pyops.bench.case import COMPILED, OURS, PLAIN, Case, Drawn, Lazy, Workload, within
from pyops.bench.cases import (
    confusion_matrix,
    cross_entropy,
    detection_transformers,
    detectors,
    evaluation,
    heatmaps,
    losses,
    mask_logits,
    nms,
    paste_masks,
    post_processing,
    resize_masks,
    rle,
    roi_align,
    roi_pool,
    segmenters,
)
from pyops.bench.style import Style
from tests.helpers import run_python
from tests.patching import deformable

CPU = torch.device("cpu")
MAP = {"count": 6, "shape": (2, 3, 20, 24), "plain_peer": True}
LOGITS, POSE = (2, 5, 24, 32), (2, 3, 32, 24)
SAM = {"prompts": 2, "side": 12, "size": (40, 50), "processor_peer": True}
QUERIES = {"count": 4, "side": 12, "size": (40, 50), "letterbox": True}
SMALL = {
    "nms": lambda device: nms.suppression(device, count=200, classes=3),
    "nms_of_one_class": lambda device: nms.suppression(device, count=200, max_output=50),
    "roi_pool_forward": lambda device: roi_pool.pooling(
        device, Style(), count=9, shape=(2, 3, 20, 24)
    ),
    "head_backward": lambda device: roi_align.pyramid(
        device, Style(passes="backward"), count=8, shape=(2, 2, 320, 480), objects=(1, 32)
    ),
    "roi_pool": lambda device: roi_pool.pooling(device, count=9, shape=(2, 3, 20, 24)),
    "rle": lambda device: rle.pasting(device, count=4, size=(60, 70)),
    "mask_iou": lambda device: rle.overlaps(device, counts=(8, 2), size=(60, 70)),
    "lraspp": lambda device: segmenters.lraspp(device, (2, 5, 64, 64)),
    "loss": lambda device: cross_entropy.loss(device, shape=LOGITS),
    "resized_loss": lambda device: cross_entropy.loss(
        device, Style(torch.bfloat16, passes="both"), shape=LOGITS, stride=4
    ),
    "dice": lambda device: losses.dice(device, shape=LOGITS, stride=4, library_peer=True),
    "dice_and_ce": lambda device: losses.dice(
        device, shape=(2, 3, 4, 5, 6), with_cross_entropy=True, library_peer=True
    ),
    "binary_dice_and_ce": lambda device: losses.dice(
        device, shape=(2, 1, 8, 8), with_cross_entropy=True, library_peer=True
    ),
    "focal": lambda device: losses.binary(device, shape=LOGITS, library_peer=True),
    "focal_of_anchors": lambda device: losses.anchors(device, shape=(2, 30, 8)),
    "softmax_focal": lambda device: losses.softmax_focal(device, shape=LOGITS),
    "labels": lambda device: confusion_matrix.counting(device, stride=None, shape=LOGITS),
    "logits": lambda device: confusion_matrix.counting(device, stride=4, shape=LOGITS),
    "argmax": lambda device: confusion_matrix.argmax(device, shape=LOGITS),
    "decoding": lambda device: heatmaps.decoding(device, bare_peer=True, shape=POSE),
    "expectation": lambda device: heatmaps.expectation(device, shape=POSE),
    "keypoints": lambda device: heatmaps.keypoints(device, shape=(4, *POSE[1:]), max_side=60),
    "peaks": lambda device: heatmaps.peaks(device, shape=POSE),
    "roi_align": lambda device: roi_align.one_level(device, **MAP),
    "roi_align_backward": lambda device: roi_align.one_level(
        device, Style(passes="backward"), **MAP
    ),
    "pyramid": lambda device: roi_align.pyramid(device, count=8, shape=(2, 2, 320, 480)),
    "paste": lambda device: paste_masks.paste(device, count=3, size=(40, 50)),
    "sam": lambda device: resize_masks.resize(device, **SAM),
    "sam2": lambda device: resize_masks.resize(device, padded=False, **SAM),
    "masks_in_boxes": lambda device: mask_logits.cutting(device, **QUERIES),
    "resized_rle": lambda device: mask_logits.encoding(device, **QUERIES),
    "mask_statistics": lambda device: mask_logits.measuring(device, **QUERIES),
    "merge_masks": lambda device: mask_logits.merging(device, **QUERIES),
}


def needs(*libraries):
    missing = [name for name in libraries if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


@pytest.mark.backends("cpu", "cuda")
@pytest.mark.parametrize("build", SMALL.values(), ids=SMALL)
def test_every_peer_does_the_same_job(backend, build):
    workload = build(torch.device(backend.device))
    with torch.compiler.set_stance("force_eager"):
        agreements = [workload.compare(workload.ours(), peer()) for peer in workload.peers.values()]
    if not agreements:
        pytest.skip("no peer is installed")
    assert [agreement for agreement in agreements if not agreement.ok] == []


@needs("transformers")
def test_the_steps_of_models_with_deformable_attention():
    size, cases = (64, 64), detection_transformers
    for workload in [
        cases.inference(CPU, partial(deformable.build, "DeformableDetr"), size),
        cases.training(CPU, partial(deformable.build, "RTDetr", 4), cases.box_targets, size),
        cases.training(CPU, partial(deformable.build, "Mask2Former", 4), cases.mask_targets, size),
    ]:
        (stock,) = workload.peers.values()
        assert workload.compare(workload.ours(), stock()).ok


@needs("hotcoco", "pycocotools")
def test_the_same_ap_as_pycocotools():
    workload = evaluation.scoring(CPU, 3, 20)
    stats = workload.ours()
    assert 0.05 < stats[0] < 0.95
    for library in "pycocotools", "hotcoco":
        assert workload.compare(stats, workload.peers[library]()).ok


@needs("transformers")
@pytest.mark.parametrize("task", ["semantic", "instance", "panoptic"])
def test_post_processing_agrees(task):
    options = {"queries": 10, "side": 16, "size": (40, 50)}
    workload = post_processing.post_processing(CPU, "MaskFormerImageProcessor", task, **options)
    (stock,) = workload.peers.values()
    assert workload.compare(workload.ours(), stock()).ok


def test_names_are_unique():
    names = [case.name for case in cases.select()]
    assert len(set(names)) == len(names)


@pytest.mark.parametrize(
    ("theirs", "ok"),
    [([1, 2.001], True), ([1, 2.1], False), ([1, torch.nan], False), ([[1, 2.0]], False)],
)
def test_within(theirs, ok):
    assert within(1e-3)(torch.tensor([1, 2.0]), torch.tensor(theirs)).ok == ok


def test_only_agreeing_peers_get_a_ratio():
    peers = {
        "right": lambda: torch.ones(9),
        "wrong": lambda: torch.zeros(9),
        "broken": lambda: 1 / 0,
    }
    workload = Workload(lambda: torch.ones(9), peers, 36)
    run = {"device": "cpu", "bytes_per_second": 1e9, "cases": []}
    results.add(run, Case("ones", "", lambda _: workload), 0)
    rows = run["cases"][0]["contenders"]
    assert [name for name in rows if "ratio" in rows[name]] == ["right"]
    assert rows["right"]["ratio"] == rows["right"]["seconds"] / rows[OURS]["seconds"]
    assert "ZeroDivisionError" in rows["broken"]["detail"]
    assert not results.all_agree(run)


def test_a_slow_contender_is_timed_six_times():
    def slow():
        time.sleep(0.002)
        return torch.ones(1)

    run = {"device": "cpu", "bytes_per_second": 1e9, "cases": []}
    results.add(run, Case("slow", "", lambda _: Workload(slow, {"peer": slow})), 0)
    assert [row["calls"] for row in run["cases"][0]["contenders"].values()] == [6, 6]


def test_the_first_call_after_anothers_turn_is_not_timed(monkeypatch):
    clock, last = [0.0], [None]

    def call(name):
        clock[0] += 1 if last[0] == name else 100
        last[0] = name

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    timings = measure.times({"a": lambda: call("a"), "b": lambda: call("b")}, CPU, 0)
    assert {timing.seconds for own in timings.values() for timing in own} == {1}


@pytest.mark.parametrize("drawn", [None, Drawn("op", 0, False, False)])
def test_only_a_sweep_leaves_out_a_peer_that_is_far_from_the_fastest(drawn, monkeypatch):
    clock = [0.0]

    def taking(seconds):
        def call():
            clock[0] += seconds
            return torch.ones(1)

        return call

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    workload = Workload(taking(1), {"far": taking(40), "near": taking(20), "fastest": taking(10)})
    run = {"device": "cpu", "bytes_per_second": 1e9, "cases": []}
    results.add(run, Case("case", "", lambda _: workload, drawn=drawn), 0)
    ratios = {name: row.get("ratio") for name, row in run["cases"][0]["contenders"].items()}
    assert ratios == {OURS: None, "far": None if drawn else 40, "near": 20, "fastest": 10}


@pytest.mark.parametrize("interface", ["function", "compiled"])
def test_plain_torch_runs_both_eagerly_and_compiled(interface, monkeypatch):
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile_with(f, backend="eager"))

    def says_if_compiled(x):
        return x + torch.compiler.is_dynamo_compiling()

    style = Style(interface=interface)
    functions = {OURS: says_if_compiled, **style.torch_peers(says_if_compiled)}
    calls = style.calls(functions, torch.zeros(()))
    assert {name: bool(call()) for name, call in calls.items()} == {
        OURS: interface == "compiled",
        PLAIN: False,
        COMPILED: True,
    }


@pytest.mark.skipif(not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="needs Linux")
@pytest.mark.parametrize(
    ("setting", "expected"), [("allocator.give_torch_huge_pages()", True), ("pass", False)]
)
def test_huge_pages_are_given_and_noticed(setting, expected, monkeypatch):
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")
    script = (
        "import pyops.cli; from pyops.bench import allocator; "
        f"{setting}; print(allocator.torch_has_huge_pages())"
    )
    assert run_python("-c", script).strip() == str(expected)


def test_openvino_is_loaded_without_its_telemetry():
    if not find_spec("openvino"):
        pytest.skip("needs OpenVINO")
    nms.suppression(CPU, count=5).peers["OpenVINO"]()
    assert not [name for name in sys.modules if name.startswith("openvino_telemetry.")]


def test_a_shared_cache_is_in_nobodys_peak_memory():
    table = cache(lambda: torch.ones(1000))

    def call():
        return table()[:10].clone()

    run = {"device": "cpu", "bytes_per_second": 1e9, "cases": []}
    results.add(run, Case("cached", "", lambda _: Workload(call, {PLAIN: call})), 0)
    assert [row["peak_bytes"] for row in run["cases"][0]["contenders"].values()] == [40, 40]


def test_a_cache_that_each_call_refills_counts_equally_for_all():
    """SAM 2 caches one position embedding, and asks for several sizes in each call."""
    table = lru_cache(maxsize=1)(torch.ones)

    def call():
        table(10)
        return table(1000)[:10].clone()

    run = {"device": "cpu", "bytes_per_second": 1e9, "cases": []}
    results.add(run, Case("refilled", "", lambda _: Workload(call, {PLAIN: call})), 0)
    assert [row["peak_bytes"] for row in run["cases"][0]["contenders"].values()] == [40, 40]


def test_a_library_that_fails_to_import_fails_only_its_own_row(monkeypatch, tmp_path):
    (tmp_path / "broken.py").write_text("raise AttributeError('no TorchScript')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(losses, "SMP", "broken")
    build = partial(losses.dice, shape=(1, 3, 8, 8), library_peer=True)
    run = {"device": "cpu", "bytes_per_second": 1e9, "cases": [], "errors": {}}
    with torch.compiler.set_stance("force_eager"):
        results.add(run, Case("dice", "", build), 0)
    rows = run["cases"][0]["contenders"]
    assert "no TorchScript" in rows["broken"]["detail"]
    assert rows[PLAIN]["agrees"]


def test_a_lazy_calls_first_run_is_not_checked():
    values = iter([2.0])
    workload = Workload(
        lambda: torch.ones(1), {PLAIN: Lazy(lambda: torch.tensor([next(values, 1.0)]))}
    )
    run = {"device": "cpu", "bytes_per_second": 1e9, "cases": []}
    results.add(run, Case("lazy", "", lambda _: workload), 0)
    assert run["cases"][0]["contenders"][PLAIN]["agrees"]


def test_peak_bytes_counts_temporaries_but_not_what_was_freed():
    def call():
        torch.empty(1000)
        return torch.empty(1000) + torch.empty(1000)

    assert measure.with_peak_bytes(call, CPU)[1] == 12000


def test_detections_are_compared_in_any_order():
    found = {
        "boxes": torch.rand(4, 4) * 100,
        "labels": torch.tensor([1, 1, 2, 3]),
        "scores": torch.rand(4),
        "masks": torch.rand(4, 1, 5, 5),
        "keypoints": torch.rand(4, 3, 3),
    }
    assert detectors.compare({name: t.flip(0) for name, t in found.items()}, found).ok
    assert not detectors.compare({name: t[:0] for name, t in found.items()}, found).ok
    for name in found:
        assert not detectors.compare({**found, name: found[name] + 1}, found).ok
