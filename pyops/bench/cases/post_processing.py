"""Transformers' post-processing of masks, stock and patched, on made-up outputs of its models."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

import pyops
from pyops.bench.case import STOCK, Agreement, Workload, within
from pyops.bench.cases._models import HD, Size, model_case, patched_copy
from pyops.bench.cases.mask_logits import object_logits

_CLASSES = 133  # COCO's things and stuff.


def query_outputs(queries: int, side: int, objects: int, classes: int = _CLASSES) -> list[Tensor]:
    """One image's class logits and mask logits. The first `objects` queries are sure of a class."""
    class_logits = torch.randn(queries, classes + 1)
    class_logits[objects:, -1] += 9
    class_logits[torch.arange(objects), torch.randint(classes, (objects,))] += 10
    return [class_logits[None], object_logits(queries, side)[None]]


def same_segments(ours: Any, theirs: Any) -> Agreement:
    mine, other = ours[0], theirs[0]
    if isinstance(mine, Tensor):
        return within(1e-4)(mine, other)
    labels = [[info["label_id"] for info in result["segments_info"]] for result in (mine, other)]
    pixels = within(1e-4)(mine["segmentation"].long(), other["segmentation"].long())
    detail = f"{len(labels[0])} and {len(labels[1])} segments; the map {pixels.detail}"
    return Agreement(pixels.ok and labels[0] == labels[1], detail)


def post_processing(
    device: torch.device,
    processor: str,
    task: str,
    *,
    queries: int = 100,
    side: int = 96,
    size: Size = HD,
    **settings: Any,
) -> Workload:
    import transformers

    class_logits, masks = [
        values.to(device) for values in query_outputs(queries, side, queries // 5)
    ]
    outputs = SimpleNamespace(class_queries_logits=class_logits, masks_queries_logits=masks)
    options: dict[str, Any] = {"label_ids_to_fuse": set()} if task == "panoptic" else {}
    stock = getattr(transformers, processor)(**settings)
    patched = patched_copy(stock)
    ours, theirs = [
        partial(
            getattr(each, f"post_process_{task}_segmentation"),
            outputs,
            target_sizes=[size],
            **options,
        )
        for each in (patched, stock)
    ]
    return Workload(ours, {STOCK: theirs}, compare=same_segments)


def _same_masks(ours: Any, theirs: Any) -> Agreement:
    if not ours["masks"] or len(ours["masks"]) != len(theirs["masks"]):
        return Agreement(False, f"{len(ours['masks'])} masks against {len(theirs['masks'])}")
    return within(1e-5)(ours["masks"], theirs["masks"])


def automatic_masks(device: torch.device, size: Size = HD, points_per_side: int = 4) -> Workload:
    """The decoder runs with seeded weights, and made-up masks then take the place of its own."""
    import transformers

    model = transformers.Sam2Model(transformers.Sam2Config()).to(device).eval()
    width = model.config.mask_decoder_config.hidden_size
    embeddings = [
        torch.randn(1, width // shrink, side, side, device=device)
        for shrink, side in [(8, 256), (4, 128), (1, 64)]
    ]
    model.get_image_embeddings = lambda pixels: embeddings

    shape = (1, points_per_side**2, 3)
    masks = 10 * object_logits(shape[1] * shape[2], 256).view(*shape, 256, 256).to(device)
    scores = 0.7 + 0.3 * torch.rand(shape).to(device)
    model.register_forward_hook(lambda *_: {"pred_masks": masks, "iou_scores": scores})

    patched, stock = [
        transformers.pipeline(
            "mask-generation",
            model=model,
            image_processor=transformers.Sam2ImageProcessor(),
            device=device,
        )
        for _ in range(2)
    ]
    pyops.patch(patched)
    photo = Image.new("RGB", size[::-1])
    ours, theirs = [
        partial(each, photo, points_per_crop=points_per_side) for each in (patched, stock)
    ]
    return Workload(ours, {STOCK: theirs}, compare=_same_masks)


CASES = [
    *[
        model_case(
            f"mask2former/{task}",
            f"Mask2Former's {task} segmentation: 100 queries of 96x96 to 1080x1920",
            partial(post_processing, processor="Mask2FormerImageProcessor", task=task),
        )
        for task in ("semantic", "instance", "panoptic")
    ],
    model_case(
        "eomt/instance",
        "EoMT's instance segmentation: 200 queries of 160x160 to 480x640",
        partial(
            post_processing,
            processor="EomtImageProcessor",
            task="instance",
            queries=200,
            side=160,
            size=(480, 640),
        ),
    ),
    model_case(
        "sam2/automatic_masks",
        "SAM 2's mask-generation pipeline, without its image encoder: 16 points at 1080x1920",
        automatic_masks,
    ),
]
