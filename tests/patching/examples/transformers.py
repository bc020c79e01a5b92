from types import SimpleNamespace

import torch

from tests.patching.examples import Example


def noise(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def processor(name):
    def build():
        import transformers

        return getattr(transformers, name)()

    return build


SEGMENTERS = [
    *["Segformer", "UperNet", "DPT", "Beit", "Data2VecVision"],
    *["MobileNetV2", "MobileViT", "MobileViTV2", "Sapiens2", "Tipsv2Dpt"],
]


def segmenter(name="Segformer", classes=5):
    """A tiny `<name>ForSemanticSegmentation`, in float64."""
    import transformers

    vit = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "image_size": 32}
    vit |= {"num_hidden_layers": 4, "patch_size": 8}
    beit = {**vit, "out_indices": [1, 2, 3, 4], "auxiliary_channels": 8, "pool_scales": [1, 2]}
    resnet = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    stages = ["stage1", "stage2", "stage3", "stage4"]
    settings = {
        "Segformer": lambda: {
            "depths": [1] * 4,
            "hidden_sizes": [8] * 4,
            "num_attention_heads": [1] * 4,
            "decoder_hidden_size": 8,
        },
        "UperNet": lambda: {
            "backbone_config": transformers.ResNetConfig(**resnet, out_features=stages),
            "hidden_size": 8,
            "pool_scales": [1, 2],
            "auxiliary_in_channels": 8,
            "auxiliary_channels": 8,
        },
        "DPT": lambda: {
            **vit,
            "backbone_out_indices": [0, 1, 2, 3],
            "neck_hidden_sizes": [8] * 4,
            "fusion_hidden_size": 8,
        },
        "Sapiens2": lambda: {
            **vit,
            "head_config": {"upsample_out_channels": [8], "conv_out_channels": [8]},
        },
        "Tipsv2Dpt": lambda: {
            "backbone_config": {
                **vit,
                "model_type": "tipsv2_vision_model",
                "out_indices": [1, 2, 3, 4],
                "reshape_hidden_states": False,
            },
            "neck_hidden_sizes": [8] * 4,
            "fusion_hidden_size": 8,
        },
        "Beit": lambda: beit,
        "Data2VecVision": lambda: beit,
        "MobileNetV2": lambda: {"depth_multiplier": 0.1, "finegrained_output": False},
        "MobileViT": lambda: {
            "hidden_sizes": [8] * 3,
            "neck_hidden_sizes": [8] * 7,
            "aspp_out_channels": 8,
            "output_stride": 16,
        },
        "MobileViTV2": lambda: {
            "width_multiplier": 0.125,
            "n_attn_blocks": [1] * 3,
            "aspp_out_channels": 8,
            "output_stride": 16,
        },
    }[name]()
    config = getattr(transformers, f"{name}Config")(num_labels=classes, **settings)
    torch.manual_seed(0)
    return getattr(transformers, f"{name}ForSemanticSegmentation")(config).double().eval()


def segmentation_batch():
    images = noise(2, 3, 32, 32)
    labels = (images[:, 0].abs() * 3).long()
    return {"pixel_values": images, "labels": labels.where(labels < 5, 255)}


def segment(model):
    output = model(**segmentation_batch())
    return output.loss, output.logits


def label(own):
    outputs = SimpleNamespace(logits=noise(2, 5, 8, 8))
    return own.post_process_semantic_segmentation(outputs, [(20, 31), (9, 8)])


def find_keypoints(own):
    x, y = 3 * noise(2, 2, 3, 1, 1).float()
    distances = (torch.arange(48) - 24 - x) ** 2 + (torch.arange(64)[:, None] - 32 - y) ** 2
    outputs = SimpleNamespace(heatmaps=(-distances / 8).exp())
    return own.post_process_pose_estimation(outputs, [[[10, 20, 100, 200], [50, 5, 300, 90]]])


def sam_masks(own):
    sizes = {"reshaped_input_sizes": [(24, 32)], "pad_size": {"height": 32, "width": 32}}
    options = {} if "Sam2" in type(own).__name__ else sizes
    return own.post_process_masks([noise(1, 3, 8, 8)], [(37, 50)], **options)


# The stock method puts each result into a record, and takes it out again.
_RECORDS = "SemanticSegmentationPostProcessorOutput", "BatchFeature", "requires_backends"

EXAMPLES = [
    *[
        Example(
            name, "transformers", lambda name=name: segmenter(name), segment, {"cross_entropy": n}
        )
        for name, n in {"Segformer": 1, "UperNet": 2, "Beit": 2, "Data2VecVision": 2}.items()
    ],
    *[
        Example(
            name, "transformers", processor(name), label, {"upsample_argmax": 2}, harmless=_RECORDS
        )
        for name in ("SegformerImageProcessor", "SegformerImageProcessorPil")
    ],
    *[
        Example(
            name,
            "transformers",
            processor(name),
            find_keypoints,
            {"decode_heatmaps": 1},
            tolerance=2e-3,
            takes_tensors=False,
        )
        for name in ("VitPoseImageProcessor", "VitPoseImageProcessorPil")
    ],
    *[
        Example(name, "transformers", processor(name), sam_masks, {"resize_masks": 1})
        for name in ("SamImageProcessor", "SamImageProcessorPil", "Sam2ImageProcessor")
    ],
]
