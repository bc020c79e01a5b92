"""Tiny models of transformers' that have deformable attention, with batches for them."""

import torch

_STAGES = ["stage1", "stage2", "stage3", "stage4"]
_SIDE = 64


def _resnet(transformers, first_stage):
    return transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8] * 4,
        depths=[1] * 4,
        layer_type="basic",
        out_features=_STAGES[first_stage:],
    )


def _settings(transformers, name):
    detr = {"d_model": 32, "num_queries": 6, "encoder_layers": 1, "decoder_layers": 2}
    detr |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    detr |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "dropout": 0.0}
    real_time = {**detr, "encoder_hidden_dim": 32, "num_denoising": 0}
    real_time |= {"encoder_in_channels": [8] * 3, "decoder_in_channels": [32] * 3}
    if name == "Mask2Former":
        return {
            "backbone_config": _resnet(transformers, 0),
            **dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim"], 32),
            **dict.fromkeys(["encoder_feedforward_dim", "dim_feedforward"], 16),
            **{"encoder_layers": 1, "decoder_layers": 2, "num_attention_heads": 2},
            **{"num_queries": 6, "train_num_points": 64},
        }
    own = {
        "DeformableDetr": {**detr, "num_feature_levels": 3},
        "RTDetr": real_time,
        "RTDetrV2": real_time,
        "DFine": {**real_time, "decoder_n_points": [3, 6, 3]},
    }
    return {"backbone_config": _resnet(transformers, 1), **own[name]}


def build(name, classes=3):
    """In eval mode, and with its points moved off the cells' borders, where they all start."""
    import transformers

    settings = _settings(transformers, name)
    config = getattr(transformers, f"{name}Config")(num_labels=classes, **settings)
    task = "UniversalSegmentation" if name == "Mask2Former" else "ObjectDetection"
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}For{task}")(config)
    for path, weights in model.named_parameters():
        if "sampling_offsets" in path or "attention_weights" in path:
            weights.data += 0.05 * torch.randn_like(weights)
    return model.eval()


def images(seed=0):
    return torch.randn(2, 3, _SIDE, _SIDE, generator=torch.Generator().manual_seed(seed))


def batch(model, seed=0):
    pixels, classes = images(seed).to(model.dtype), torch.tensor([0, 2])
    if "Segmentation" in type(model).__name__:
        masks = [(image[:2] > 0).to(model.dtype) for image in pixels]
        return {"pixel_values": pixels, "mask_labels": masks, "class_labels": [classes] * 2}
    boxes = torch.tensor([[0.3, 0.4, 0.2, 0.3], [0.7, 0.6, 0.4, 0.2]], dtype=model.dtype)
    return {"pixel_values": pixels, "labels": [{"class_labels": classes, "boxes": boxes}] * 2}
