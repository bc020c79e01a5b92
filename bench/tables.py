"""Writes the tables of the README and docs from the runs in bench/results: `make tables`.

A table stands between the lines `<!-- table: NAME -->` and `<!-- end of table -->`.
"""

import re
from pathlib import Path

from pyops.bench import results, sweep
from pyops.bench.case import OURS, STOCK
from pyops.bench.table import memory_text, ratio_text, time_text

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "README.md", ROOT / "docs/benchmarks.md"
CASES, SWEEP = ROOT / "bench/results/cpu.json", ROOT / "bench/results/sweep-cpu.json"
_TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end of table -->)", re.DOTALL)
_WORST_SHOWN = 12

#: The README's rows: a case, its job, and the library that users most often have for it.
HEADLINES = [
    ("roi_align", "RoIAlign", "torchvision"),
    ("roi_align/backward", "Its backward pass", "torchvision"),
    ("deformable_attention", "Deformable attention and its gradients", "plain torch"),
    ("box_iou_rotated", "IoU of 2,000 by 2,000 rotated boxes", "torchvision"),
    ("nms", "NMS of 5,000 boxes", "torchvision"),
    ("paste_masks", "Pasting 100 masks", "torchvision"),
    ("resize_masks", "Resizing 48 of SAM's masks", "transformers"),
    ("cross_entropy", "Pixel loss and gradient", "plain torch"),
    ("upsample_cross_entropy", "The same from logits at 1/4 size", "plain torch"),
    ("dice_loss", "Dice loss and gradient", "segmentation_models_pytorch"),
    ("confusion_matrix/logits", "Confusion matrix from logits", "torchmetrics"),
    ("heatmaps_to_keypoints", "Keypoint R-CNN's decoding", "torchvision"),
    ("mask_rcnn", "Mask R-CNN inference, as a whole", STOCK),
    ("lraspp", "LR-ASPP training step, as a whole", STOCK),
    ("deformable_detr/training", "Deformable DETR training step, as a whole", STOCK),
    ("yolo/segment", "YOLO26n-seg inference, as a whole", STOCK),
]


def markdown(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def headlines(run):
    cases = {case["name"]: case for case in run["cases"]}
    rows = []
    for name, job, usual in HEADLINES:
        ratios = sweep.peer_ratios(cases[name])
        fastest = next(iter(ratios))
        rows.append([job, usual, ratio_text(ratios[usual]), fastest, ratio_text(ratios[fastest])])
    return markdown(["Job", "Usual peer", "Times faster", "Fastest peer", "Times faster"], rows)


def ops(run):
    rows = []
    for case in run["cases"]:
        if case["is_model"]:
            continue
        seconds, floor = case["contenders"][OURS]["seconds"], case["floor_seconds"]
        (fastest, ratio), *others = sweep.peer_ratios(case).items()
        rows.append(
            [
                f"`{case['name']}`",
                case["title"],
                time_text(seconds),
                f"{floor / seconds:.0%}" if floor else "",
                fastest,
                ratio_text(ratio),
                ", ".join(f"{peer} {ratio_text(own)}" for peer, own in others),
            ]
        )
    columns = ["Case", "Input", "Pyops", "Of floor", "Fastest peer", "Times faster", "Other peers"]
    return markdown(columns, rows)


def models(run):
    rows = []
    for case in run["cases"]:
        if case["is_model"]:
            stock, patched = case["contenders"][STOCK], case["contenders"][OURS]
            times = [time_text(row["seconds"]) for row in (stock, patched)]
            memory = [memory_text(row["peak_bytes"]) for row in (stock, patched)]
            rows.append(
                [f"`{case['name']}`", case["title"], *times, ratio_text(stock["ratio"]), *memory]
            )
    columns = ["Case", "Job", "Stock", "Patched", "Times faster", "Stock memory", "Patched memory"]
    return markdown(columns, rows)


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
        rows.append([words, len(ratios), sum(r < 1 for r in ratios), sum(r >= 2 for r in ratios)])
    return markdown(["The fastest peer takes", "Cases", "Pyops is slower", "2x or more"], rows)


def sweep_worst(run):
    worst = [outcome for outcome in sweep.outcomes(run) if not outcome.is_small][:_WORST_SHOWN]
    rows = [[f"`{o.name}`", o.title, time_text(o.ours), o.peer, ratio_text(o.ratio)] for o in worst]
    return markdown(["Case", "Input", "Pyops", "Fastest peer", "Times faster"], rows)


def current_pages():
    """Each page's text, with its tables made anew."""
    cases, drawn = results.load(CASES), results.load(SWEEP)
    tables = {make.__name__: make(cases) for make in (headlines, ops, models)}
    tables |= {make.__name__: make(drawn) for make in (sweep_ops, sweep_counts, sweep_worst)}
    return {
        page: _TABLE.sub(lambda found: found[1] + tables[found[2]] + found[3], page.read_text())
        for page in PAGES
    }


if __name__ == "__main__":
    for page, text in current_pages().items():
        page.write_text(text)
