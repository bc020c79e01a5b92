"""Writes the tables of the README and docs from the runs in bench/results: `make tables`.

A table stands between the lines `<!-- table: NAME -->` and `<!-- end of table -->`.
"""

import re
from pathlib import Path

from pyops.bench import results, sweep
from pyops.bench.case import OURS, STOCK
from pyops.bench.cases import post_processing
from pyops.bench.table import memory_text, ratio_text, time_text

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))
CASES, SWEEP = ROOT / "bench/results/cpu.json", ROOT / "bench/results/sweep-cpu.json"
_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end of table -->)", re.DOTALL)
_WORST_SHOWN = 12
SMP = "segmentation_models_pytorch"

#: For the README, by library: a family that `patch` knows, and the case that stands for it.
FAMILIES = {
    "torchvision": [
        ("Faster and Mask R-CNN", "Mask R-CNN inference", "mask_rcnn"),
        ("Keypoint R-CNN", "Inference", "keypoint_rcnn"),
        ("RetinaNet, FCOS", "RetinaNet training step", "retinanet/training"),
        ("SSD", "SSDlite inference", "ssdlite"),
        ("FCN, DeepLabV3, LR-ASPP", 'LR-ASPP training step, `logits="low_res"`', "lraspp"),
    ],
    "transformers": [
        (
            "Deformable DETR, Grounding DINO",
            "Deformable DETR training step",
            "deformable_detr/training",
        ),
        ("RT-DETR, D-FINE", "RT-DETR training step", "rt_detr/training"),
        ("Mask2Former, OneFormer, EoMT", "Mask2Former, 1080p photo to instances", "mask2former"),
        ("SegFormer, UperNet, DPT, BEiT", "SegFormer training step", "segformer"),
        ("SAM, SAM 2", "SAM 2, 1080p photo to masks", "sam2"),
        ("ViTPose", "Photo to keypoints", "vitpose"),
    ],
    "Ultralytics": [("YOLO detect, segment, pose, OBB", "YOLO26n-seg `predict`", "yolo/segment")],
    "detectron2": [("R-CNNs, Panoptic FPN", "Mask R-CNN inference", "detectron2")],
    SMP: [("Dice, Jaccard, Tversky and focal loss", "DeepLabV3+ training step", "deeplabv3plus")],
    "MONAI": [("Dice and DiceCE loss", "3D UNet training step", "monai_unet")],
}

#: For the README: a case, its job, and the library that users most often have for it.
HEADLINES = [
    ("roi_align", "RoIAlign, forward", "torchvision"),
    ("roi_align/backward", "RoIAlign, backward", "torchvision"),
    ("deformable_attention", "Deformable attention, forward and backward", "plain torch"),
    ("nms", "NMS of 5,000 boxes", "torchvision"),
    ("box_iou_rotated", "IoU of 2,000 by 2,000 rotated boxes", "torchvision"),
    ("paste_masks", "Pasting 100 masks", "torchvision"),
    ("resize_masks", "Resizing 48 of SAM's masks", "transformers"),
    ("cross_entropy", "Cross-entropy and its gradient", "plain torch"),
    ("upsample_cross_entropy", "Cross-entropy from logits at 1/4 size", "plain torch"),
    ("dice_loss", "Dice loss and its gradient", SMP),
    ("confusion_matrix/logits", "Confusion matrix from logits", "torchmetrics"),
    ("heatmaps_to_keypoints", "Keypoint R-CNN's decoding", "torchvision"),
]

#: The ops in each table of the benchmark page.
OP_TABLES = {
    "pooling": ["roi_align", "roi_pool"],
    "attention": ["deformable_attention"],
    "nms": ["nms"],
    "rotated": ["box_iou_rotated", "nms_rotated"],
    "pasting": ["paste_masks"],
    "resizing": ["resize_masks", "mask_statistics", "merge_masks"],
    "rle": ["encode_rle", "decode_rle", "paste_masks_rle", "resize_masks_rle", "segmentation_ap"],
    "mask_measures": ["masks_to_boxes", "mask_iou"],
    "cross_entropy": ["cross_entropy", "upsample_cross_entropy"],
    "dice_and_focal": ["dice_loss", "dice_and_ce", "focal_loss"],
    "confusion_matrix": ["confusion_matrix", "upsample_argmax"],
    "heatmaps": ["decode_heatmaps", "soft_argmax", "heatmaps_to_keypoints", "heatmap_peaks"],
}


def markdown(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def by_name(run):
    return {case["name"]: case for case in run["cases"]}


def _peak_memory(case):
    return [memory_text(case["contenders"][name]["peak_bytes"]) for name in (STOCK, OURS)]


def hardware(run):
    machine = run["machine"]
    processor = f"{machine['processor']}, {machine['threads']} threads"
    torch_release = machine["versions"]["torch"].partition("+")[0]
    return f"Measured on a CPU ({processor}) with torch {torch_release}.\n"


def families(run):
    """A family whose case is not in the run has no row."""
    cases = by_name(run)
    rows = []
    for library, members in FAMILIES.items():
        for family, job, name in members:
            if case := cases.get(name):
                gain = f"{case['contenders'][STOCK]['ratio']:.1f}x"
                rows.append([library, family, job, gain, *_peak_memory(case)])
    columns = ["Library", "Family", "What was timed", "Times faster"]
    return markdown([*columns, "Stock memory", "Patched memory"], rows)


def headlines(run):
    cases = by_name(run)
    rows = []
    for name, job, usual in HEADLINES:
        ratios = sweep.peer_ratios(cases[name])
        fastest = next(iter(ratios))
        rows.append([job, usual, ratio_text(ratios[usual]), fastest, ratio_text(ratios[fastest])])
    return markdown(["Op", "Usual peer", "Times faster", "Fastest peer", "Times faster"], rows)


def ops(run, names):
    """A row for each case of these ops, and a column for each of their peers."""
    cases = [case for op in names for case in run["cases"] if case["name"].partition("/")[0] == op]
    peers = dict.fromkeys(name for case in cases for name in case["contenders"] if name != OURS)
    rows = []
    for case in cases:
        seconds, floor = case["contenders"][OURS]["seconds"], case["floor_seconds"]
        ratios = {peer: ratio_text(ratio) for peer, ratio in sweep.peer_ratios(case).items()}
        fastest = next(iter(ratios))
        ratios[fastest] = f"**{ratios[fastest]}**"
        cells = [f"`{case['name']}`", case["title"], time_text(seconds)]
        share = f"{floor / seconds:.0%}" if floor else ""
        rows.append([*cells, *[ratios.get(peer, "") for peer in peers], share])
    columns = ["Case", "Input", "pyops", *[f"vs {peer}" for peer in peers], "Of floor"]
    return markdown([column.replace(SMP, "smp") for column in columns], rows)


def _stock_and_patched(cases):
    rows = []
    for case in cases:
        stock, patched = case["contenders"][STOCK], case["contenders"][OURS]
        figures = time_text(stock["seconds"]), time_text(patched["seconds"])
        gain = ratio_text(stock["ratio"])
        rows.append([f"`{case['name']}`", case["title"], *figures, gain, *_peak_memory(case)])
    columns = ["Case", "Job", "Stock", "Patched", "Times faster", "Stock memory", "Patched memory"]
    return markdown(columns, rows)


def _is_post_processing(case):
    return any(case["name"] == step.name for step in post_processing.CASES)


def models(run):
    whole = [case for case in run["cases"] if case["is_model"] and not _is_post_processing(case)]
    return _stock_and_patched(whole)


def post_processing_steps(run):
    return _stock_and_patched(filter(_is_post_processing, run["cases"]))


def sweep_ops(run):
    rows = [
        [f"`{op}`", count, *map(ratio_text, ratios)] for op, count, *ratios in sweep.summary(run)
    ]
    return markdown(sweep.SUMMARY_COLUMNS, rows)


def sweep_counts(run):
    outcomes = sweep.outcomes(run)
    limit = time_text(sweep.SMALL_SECONDS)
    rows = []
    for words, is_small in (f"{limit} or more", False), (f"Under {limit}", True):
        ratios = [outcome.ratio for outcome in outcomes if outcome.is_small == is_small]
        slower, twice = sum(r < 1 for r in ratios), sum(r >= 2 for r in ratios)
        rows.append([words, len(ratios), slower, len(ratios) - slower - twice, twice])
    return markdown(["The fastest peer takes", "Cases", "Under 1x", "1x to 2x", "2x or more"], rows)


def sweep_worst(run):
    worst = [outcome for outcome in sweep.outcomes(run) if not outcome.is_small][:_WORST_SHOWN]
    rows = [
        [f"`{o.name}`", f"`{o.title}`", time_text(o.ours), o.peer, ratio_text(o.ratio)]
        for o in worst
    ]
    return markdown(["Case", "Drawn options", "pyops", "Fastest peer", "Times faster"], rows)


def current_pages():
    """Each page's text, with its tables made anew."""
    usual, drawn = results.load(CASES), results.load(SWEEP)
    of_usual = hardware, families, headlines, models, post_processing_steps
    tables = {make.__name__: make(usual) for make in of_usual}
    tables |= {table: ops(usual, names) for table, names in OP_TABLES.items()}
    tables |= {make.__name__: make(drawn) for make in (sweep_ops, sweep_counts, sweep_worst)}
    return {
        page: _TABLE.sub(lambda found: found[1] + tables[found[2]] + found[3], page.read_text())
        for page in PAGES
    }


if __name__ == "__main__":
    for page, text in current_pages().items():
        page.write_text(text)
    measured = by_name(results.load(CASES))
    for members in FAMILIES.values():
        for family, _, name in members:
            if name not in measured:
                print(f"{CASES.name} lacks the case {name}, so there is no row for {family}")
