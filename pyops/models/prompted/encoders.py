"""The two kinds of network behind `clip`. Each embeds pictures and texts in one space."""

import inspect
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from pyops.models.common.backbones import Backbone
from pyops.models.common.crops import centre_square, cut_photo
from pyops.models.common.model import BACKBONE_RATE, STRIDE, RateGroup
from pyops.models.prompted.hub import from_pretrained, model_from, preprocess

_INITIAL_TEMPERATURE = 0.07
# A text encoder forgets the words that the captions lack unless it learns slowly.
_TEXT_RATE = 0.03


def _load(model_class: Any, name: Path | str, pretrained: bool, **options: Any) -> Any:
    """In float32, because AdamW cannot train 16-bit weights."""
    if pretrained:
        return model_from(model_class, name, dtype=torch.float32, **options)
    return model_class(from_pretrained(model_class.config_class, name), **options).float().eval()


class Encoders(nn.Module):
    #: The network from transformers.
    net: Any
    #: The logarithm of the inverse of the temperature.
    logit_scale: nn.Parameter
    #: The side of the pictures that it sees, the length of an embedding, and that of a text.
    side: int
    width: int
    max_tokens: int

    def __init__(self, name: Path | str) -> None:
        super().__init__()
        self.tokenizer = from_pretrained(transformers.AutoTokenizer, name)

    def train(self, mode: bool = True) -> Self:
        """`net` gets no dropout, so that equal captions have equal embeddings on every rank."""
        super().train(mode)
        self.net.eval()
        return self

    def pictures(self, pictures: Sequence[Tensor]) -> Tensor:
        """Embeds the centre square of each."""
        raise NotImplementedError

    def texts(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        raise NotImplementedError

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        raise NotImplementedError

    def rate_groups(self) -> list[RateGroup]:
        return []

    def save_configuration(self, folder: Path) -> None:
        self.net.config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


class CheckpointEncoders(Encoders):
    """A CLIP checkpoint from transformers."""

    def __init__(self, checkpoint: Path | str, pretrained: bool) -> None:
        config = from_pretrained(transformers.AutoConfig, checkpoint)
        if not (hasattr(config, "text_config") and hasattr(config, "vision_config")):
            raise ValueError(
                f"checkpoint must be of CLIP, and {checkpoint} is a {config.model_type}"
            )
        net = _load(transformers.CLIPModel, checkpoint, pretrained)
        super().__init__(checkpoint)
        self.net = net
        self.processor = from_pretrained(transformers.AutoImageProcessor, checkpoint)
        self.side, self.width = net.config.vision_config.image_size, net.projection_dim
        self.max_tokens = net.config.text_config.max_position_embeddings

    @property
    def logit_scale(self) -> nn.Parameter:  # type: ignore[override]
        return self.net.logit_scale

    def pictures(self, pictures: Sequence[Tensor]) -> Tensor:
        pixels = preprocess(self.processor, list(pictures), self.net)["pixel_values"]
        return self.net.get_image_features(pixels).pooler_output

    def texts(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.net.get_text_features(input_ids, attention_mask).pooler_output

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        return self.parameters()

    def save_configuration(self, folder: Path) -> None:
        super().save_configuration(folder)
        self.processor.save_pretrained(folder)


def _text_encoder(name: Path | str, pretrained: bool) -> Any:
    config = from_pretrained(transformers.AutoConfig, name)
    model_class = transformers.MODEL_MAPPING.get(type(config), None)
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if not (model_class and is_encoder) or config.is_encoder_decoder:
        raise ValueError(
            f"text_encoder must be an encoder like BERT, and {name} is a {config.model_type}"
        )
    # Distributed training fails on a parameter that gets no gradient, as a pooler's would.
    if "add_pooling_layer" in inspect.signature(model_class).parameters:
        return _load(model_class, name, pretrained, add_pooling_layer=False)
    return _load(model_class, name, pretrained)


class JoinedEncoders(Encoders):
    """A timm backbone, projected into the space of a text encoder's mean token."""

    def __init__(
        self, backbone: str, text_encoder: Path | str, size: int, pretrained: bool
    ) -> None:
        if size < STRIDE or size % STRIDE:
            raise ValueError(f"size must be a positive multiple of {STRIDE}, got {size}")
        net = _text_encoder(text_encoder, pretrained)
        super().__init__(text_encoder)
        self.net, self.side, self.width = net, size, net.config.hidden_size
        # RoBERTa and MPNet count their positions from just after the index of their padding.
        padding_index = getattr(getattr(net, "embeddings", None), "padding_idx", -1)
        positions = net.config.max_position_embeddings - padding_index - 1
        self.max_tokens = min(positions, self.tokenizer.model_max_length)

        self.backbone = Backbone(backbone, pretrained, num_classes=0)
        if self.backbone.net.pretrained_cfg.get("fixed_input_size"):  # A ViT's position embeddings.
            self.backbone = Backbone(backbone, pretrained, num_classes=0, img_size=size)
        self.projection = nn.Linear(self.backbone.net.head_hidden_size, self.width)
        self.logit_scale = nn.Parameter(torch.tensor(-math.log(_INITIAL_TEMPERATURE)))

    def _resized(self, picture: Tensor) -> Tensor:
        if picture.shape[1:] == (self.side, self.side):
            return picture
        return cut_photo(picture, centre_square(picture).to(picture.device), self.side)[0]

    def pictures(self, pictures: Sequence[Tensor]) -> Tensor:
        batch = torch.stack([self._resized(picture) for picture in pictures])
        pixels = self.backbone.normalised(batch.to(self.projection.weight))
        return self.projection(self.backbone.net(pixels))

    def texts(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.net(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        weights = attention_mask[..., None]
        return (tokens * weights).sum(dim=1) / weights.sum(dim=1)

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        yield from self.backbone.parameters()
        yield from self.net.parameters()

    def rate_groups(self) -> list[RateGroup]:
        return [
            RateGroup(list(self.backbone.parameters()), BACKBONE_RATE),
            RateGroup(list(self.net.parameters()), _TEXT_RATE),
        ]
