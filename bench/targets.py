"""Holds saved runs against the ratios that pyops' developers aim for.

    python bench/targets.py results/bench-cpu-1.json results/sweep-cpu-1.json

It exits with 1 if any is missed.
"""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path

from pyops.bench import results, sweep
from pyops.bench.case import COMPILED, PLAIN, STOCK
from pyops.bench.table import ratio_text, time_text

#: Every op should be this many times quicker than its fastest peer, or this near its memory floor.
RATIO, SHARE_OF_FLOOR = 2, 0.8
#: In a sweep on a CPU, each op's geometric mean should reach this.
MEAN_RATIO = 5
#: Where dispatch dominates, pyops may trail a peer by this many seconds.
ALLOWANCE = 25e-6

TORCHVISION = "torchvision"
_LOSS = {COMPILED: 3, PLAIN: 5}
SMP = "segmentation_models_pytorch"
_CLASS_LOSSES = {
    "dice_loss": {SMP: 10, COMPILED: 3},
    "dice_and_ce": {"monai": 10, COMPILED: 3},
    "focal_loss": {SMP: 10, COMPILED: 2},
}
_ATTENTION = {COMPILED: 15, PLAIN: 15, "torch-ms-deform-attn": 5}
_ATTENTION_CASES = ("", "/forward", "/large", "/large_forward", "/decoder", "/decoder_forward")
#: Further ratios, by kind of device, case and peer.
FURTHER = {
    "cpu": {
        "roi_align": {TORCHVISION: 12},
        "roi_align/channels_last": {TORCHVISION: 20},
        "roi_align/backward": {TORCHVISION: 30},
        "roi_align/four_levels": {TORCHVISION: 15},
        "roi_pool": {TORCHVISION: 12},
        "roi_pool/fine": {TORCHVISION: 12},
        **{f"deformable_attention{case}": _ATTENTION for case in _ATTENTION_CASES},
        "nms": {TORCHVISION: 10},
        "nms/batched": {TORCHVISION: 10},
        "box_iou_rotated": {TORCHVISION: 10},
        "box_iou_rotated/crowded": {TORCHVISION: 10},
        "nms_rotated/probiou": {COMPILED: 10},
        "masks_to_boxes": {TORCHVISION: 10},
        "paste_masks": {TORCHVISION: 10},
        "resize_masks": {"transformers": 10},
        "resize_masks/sam2": {"transformers": 10},
        "cross_entropy": _LOSS,
        "cross_entropy/150_classes": _LOSS,
        **{
            f"{loss}{case}": dict.fromkeys([*ratios, PLAIN], 10) if "resized" in case else ratios
            for loss, ratios in _CLASS_LOSSES.items()
            for case in ("", "/binary", "/volume", "/resized", "/binary_resized")
        },
        "focal_loss/anchors": {PLAIN: 10, COMPILED: 2},
        "deeplabv3plus": {STOCK: 1.25},
        "heatmaps_to_keypoints": {TORCHVISION: 10},
        "faster_rcnn": {STOCK: 1.5},
        "faster_rcnn/no_threshold": {STOCK: 1.5},
        "lraspp": {STOCK: 1.8},
        "yolo/segment": {STOCK: 1.6},
        "yolo/retina_masks": {STOCK: 1.6},
        "yolo/obb": {STOCK: 5},
        "segformer": {STOCK: 1.4},
        "mask2former/semantic": {STOCK: 15},
        "mask2former/instance": {STOCK: 8},
        "mask2former/panoptic": {STOCK: 5},
        "eomt/instance": {STOCK: 15},
        "sam2/automatic_masks": {STOCK: 1.4},
        "deformable_detr": {STOCK: 1.45},
        "deformable_detr/training": {STOCK: 1.7},
        "mask2former/training": {STOCK: 1.35},
    },
    "cuda": {
        "roi_align": {TORCHVISION: 3},
        "roi_align/channels_last": {TORCHVISION: 3},
        "roi_align/backward": {TORCHVISION: 5},
        "roi_align/four_levels": {TORCHVISION: 5},
        "roi_align/one_level": {TORCHVISION: 2.5},
        "roi_align/box_head_backward": {TORCHVISION: 3},
        "paste_masks": {TORCHVISION: 20},
        "resize_masks": {"transformers": 10},
        "upsample_cross_entropy": {PLAIN: 10, COMPILED: 3},
        "heatmaps_to_keypoints": {TORCHVISION: 20},
    },
}


@dataclass(frozen=True)
class Verdict:
    case: str
    figure: str
    met: bool


def against_fastest(outcome):
    if outcome.is_small:
        behind = outcome.ours - outcome.theirs
        place = f"{time_text(abs(behind))} {'behind' if behind > 0 else 'ahead of'} {outcome.peer}"
        figure = f"{place}; {time_text(ALLOWANCE)} behind is allowed"
        return Verdict(outcome.name, figure, behind <= ALLOWANCE)
    share = (outcome.floor or 0) / outcome.ours
    figure = f"{ratio_text(outcome.ratio)} {outcome.peer}"
    if outcome.floor:
        figure += f" and {share:.0%} of the floor"
    figure += f"; wanted {RATIO}x or {SHARE_OF_FLOOR:.0%}"
    return Verdict(outcome.name, figure, outcome.ratio >= RATIO or share >= SHARE_OF_FLOOR)


def verdicts(run):
    device = run["device"].partition(":")[0]
    found = [against_fastest(outcome) for outcome in sweep.outcomes(run)]
    for case in run["cases"]:
        for peer, wanted in FURTHER[device].get(case["name"], {}).items():
            if ratio := case["contenders"].get(peer, {}).get("ratio"):
                figure = f"{ratio_text(ratio)} {peer}; wanted {wanted}x"
                found.append(Verdict(case["name"], figure, ratio >= wanted))
    if "seeds" in run and device == "cpu":
        for op, _, _, mean, _ in sweep.summary(run):
            figure = f"a geometric mean of {ratio_text(mean)}; wanted {MEAN_RATIO}x"
            found.append(Verdict(op, figure, mean >= MEAN_RATIO))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", type=Path, help="JSON files of `pyops bench`")
    try:
        runs = [results.load(path) for path in parser.parse_args().runs]
    except (OSError, ValueError) as error:
        parser.error(str(error))
    found = [verdict for run in runs for verdict in verdicts(run)]
    missed = [verdict for verdict in found if not verdict.met]
    for verdict in missed:
        print(f"MISSED {verdict.case}: {verdict.figure}")
    print(f"{len(found) - len(missed)} of {len(found)} targets met.")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
