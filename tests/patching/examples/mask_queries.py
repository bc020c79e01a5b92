"""Transformers' processors and pipelines for models that predict a mask for each query."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from pyops.bench.cases.post_processing import query_outputs
from tests.patching.examples import Example

CLASSES = 4
PHOTO = Image.new("RGB", (150, 110))
_SMALL = {"height": 32, "width": 32}


def model_outputs(images=2, objects=7, dtype=torch.float64, **others):
    """In float64, where no pixel comes within rounding of a threshold."""
    torch.manual_seed(0)
    each = [query_outputs(9, 20, objects, CLASSES) for _ in range(images)]
    class_logits, masks = [torch.cat(parts).to(dtype) for parts in zip(*each, strict=True)]
    return SimpleNamespace(
        logits=class_logits,
        pred_masks=masks,
        class_queries_logits=class_logits,
        masks_queries_logits=masks,
        **{"patch_offsets": None, **others},
    )


def query_processor(model, backend="", **settings):
    import transformers

    kind = getattr(transformers, f"{model}ImageProcessor{backend}")
    if model == "Eomt":
        settings.setdefault("size", {"shortest_edge": 40, "longest_edge": 40})
    if model != "OneFormer":
        return kind(**settings)
    processor = kind.__new__(kind)  # Its constructor downloads a list of classes.
    classes = {"class_info_file": "ade20k.json", "metadata": {"thing_ids": [3, 1, 0, 2]}}
    vars(processor).update(classes | settings)
    return processor


def _every_task(processor):
    outputs, sizes = model_outputs(1), {"target_sizes": [(45, 70)]}
    return [
        processor.post_process_semantic_segmentation(outputs, **sizes),
        processor.post_process_instance_segmentation(outputs, **sizes)[0]["segmentation"],
        processor.post_process_panoptic_segmentation(outputs, **sizes)[0]["segmentation"],
    ]


def _pipeline(task, kind, processor, **methods):
    """Its model is of the class that it expects, but has these methods and no layers."""
    import transformers

    model = kind.__new__(kind)
    transformers.PreTrainedModel.__init__(model, kind.config_class(num_labels=CLASSES))
    model.weight = torch.nn.Parameter(torch.zeros(1))  # For its device and type.
    vars(model).update(methods)
    return transformers.pipeline(task, model=model, image_processor=processor, device="cpu")


def _queries(**inputs):
    import transformers

    return transformers.utils.ModelOutput(**vars(model_outputs(1)))


def image_segmentation():
    import transformers

    kind, processor = transformers.MaskFormerForInstanceSegmentation, query_processor("MaskFormer")
    processor.do_resize = False
    return _pipeline("image-segmentation", kind, processor, forward=_queries)


def _discs(input_points, **inputs):
    """Three discs round each point, of which the largest has a soft edge."""
    cells = torch.cartesian_prod(torch.arange(32), torch.arange(32)).flip(1).view(32, 32, 2)
    distances = (cells - input_points[0, :, :, None, None].double()).norm(dim=-1)
    radii, slopes = torch.tensor([[2.1, 4.3, 7.7], [90, 50, 2]])[..., None, None]
    masks = slopes * (radii - distances)
    scores = 0.8 + 0.2 * (masks.sum((-2, -1)) % 1)
    return {"pred_masks": masks[None], "iou_scores": scores[None].float()}


def mask_generation(name):
    import transformers

    sizes = {"size": _SMALL} if "2" in name else {"size": {"longest_edge": 32}, "pad_size": _SMALL}
    processor = getattr(transformers, name)(**sizes)
    methods = {"forward": _discs, "get_image_embeddings": torch.zeros_like}
    return _pipeline("mask-generation", transformers.SamModel, processor, **methods)


def _pictures(pipeline):
    return [np.array(segment["mask"]) for segment in pipeline(PHOTO, threshold=0.5)]


def _automatic_masks(pipeline):
    return pipeline(PHOTO, points_per_crop=2, output_bboxes_mask=True)


# The stock methods put semantic maps into one of these, and warn that no labels are fused.
_HARMLESS = "SemanticSegmentationPostProcessorOutput", "BatchFeature", "warning_once"

EXAMPLES = [
    *[
        Example(
            f"{model}ImageProcessor",
            "transformers",
            partial(query_processor, model),
            _every_task,
            {"mask_statistics": 1, "merge_masks": 3},
            harmless=_HARMLESS,
        )
        for model in ("MaskFormer", "Eomt")
    ],
    Example(
        "image-segmentation", "transformers", image_segmentation, _pictures, {"merge_masks": 1}
    ),
    *[
        Example(
            f"mask-generation-{name}",
            "transformers",
            partial(mask_generation, name),
            _automatic_masks,
            {"mask_statistics": 1, "resized_edges": 1, "nms": 1, "masks_from_edges": 1},
        )
        for name in ("SamImageProcessor", "SamImageProcessorPil", "Sam2ImageProcessor")
    ],
]
