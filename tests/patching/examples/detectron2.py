import torch

from tests.patching.detectors import generated
from tests.patching.examples import Example


def build(architecture):
    """On a ResNet-18 cut down to its first two stages."""
    from detectron2 import config, modeling

    torch.manual_seed(0)
    settings, levels, stages = config.get_cfg(), ["p2", "p3"], ["res2", "res3"]
    values = {
        "DEVICE": "cpu",
        "META_ARCHITECTURE": architecture,
        "MASK_ON": True,
        "BACKBONE.NAME": "build_resnet_fpn_backbone",
        "RESNETS.DEPTH": 18,
        "RESNETS.RES2_OUT_CHANNELS": 64,
        "RESNETS.NORM": "GN",
        "RESNETS.OUT_FEATURES": stages,
        "FPN.IN_FEATURES": stages,
        "FPN.OUT_CHANNELS": 8,
        "RPN.IN_FEATURES": levels,
        "RPN.PRE_NMS_TOPK_TEST": 50,
        "RPN.POST_NMS_TOPK_TEST": 10,
        "ROI_HEADS.NAME": "StandardROIHeads",
        "ROI_HEADS.IN_FEATURES": levels,
        "ROI_HEADS.NUM_CLASSES": 5,
        "ROI_HEADS.BATCH_SIZE_PER_IMAGE": 32,
        "ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
        "ROI_BOX_HEAD.NUM_FC": 1,
        "ROI_BOX_HEAD.FC_DIM": 16,
        "ROI_BOX_HEAD.POOLER_RESOLUTION": 3,
        "ROI_MASK_HEAD.CONV_DIM": 16,
        "SEM_SEG_HEAD.IN_FEATURES": levels,
        "SEM_SEG_HEAD.NUM_CLASSES": 2,
        "SEM_SEG_HEAD.CONVS_DIM": 32,
        "ANCHOR_GENERATOR.SIZES": [[32]],
    }
    settings.MODEL.merge_from_list([item for pair in values.items() for item in pair])
    settings.TEST.DETECTIONS_PER_IMAGE = 5
    model = modeling.build_model(settings)
    model.backbone.top_block.in_feature = levels[-1]
    model.roi_heads.mask_head.predictor.weight.data *= 1000
    return model


@torch.no_grad()
def detect(model):
    inputs = [{"image": 255 * generated()[0][0][:, :32, :48], "height": 60, "width": 90}]
    found = model.eval()(inputs)[0]["instances"]
    assert found.pred_masks.any()
    return found.pred_boxes.tensor, found.pred_classes, found.pred_masks


def roi_align():
    from detectron2.layers import ROIAlign

    return ROIAlign(2, 0.5, 0)


def pool(module):
    maps = torch.randn(1, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    return module(maps, torch.tensor([[0, 1, 1, 6, 7.0]]))


# The first three serve the loop over levels, which the kernel has no need of.
_HELPERS = "nonzero_tuple", "shapes_to_tensor", "Boxes.__len__", "_ignore_torch_cuda_oom"

EXAMPLES = [
    *[
        Example(
            name,
            "detectron2",
            lambda name=name: build(name),
            detect,
            {"multiscale_roi_align": 2, "paste_masks": 1},
            harmless=_HELPERS,
            tolerance=1e-4,
        )
        for name in ("GeneralizedRCNN", "PanopticFPN")
    ],
    Example("ROIAlign", "detectron2", roi_align, pool, {"roi_align": 1}),
]
