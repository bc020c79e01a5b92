"""CLIP (Radford et al., 2021): photos and texts in one space, where a text can label a photo."""

import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pyops.models.common.crops import cut_photo, squares_round
from pyops.models.common.model import Loss, Model, RateGroup, checked, checked_boxes
from pyops.models.prompted.contrastive import contrastive_loss
from pyops.models.prompted.encoders import CheckpointEncoders, Encoders, JoinedEncoders

_CHECKPOINT = "openai/clip-vit-base-patch32"
_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH = 32
# The paper's bound on the inverse of the temperature, which keeps training stable.
_MAX_SCALE = 100


def _with_caption(template: str, example: dict[str, Any]) -> dict[str, Any]:
    """The example of a box has a "name" in place of a caption."""
    if "name" not in example:
        return example
    return {"photo": example["photo"], "caption": template.replace("{}", example["name"])}


def _unit_vectors(features: Tensor) -> Tensor:
    return F.normalize(features.to(torch.promote_types(features.dtype, torch.float32)))


class CLIP(Model):
    """A CLIP checkpoint, or a timm backbone that is joined to a text encoder.

    Args:
        checkpoint: a name on the Hugging Face hub, or a folder. By default, OpenAI's ViT-B/32.
        template: each label replaces its {}.
        backbone: a name in timm, to use in place of a checkpoint. The model then needs training.
        text_encoder: the backbone's partner, as a name or folder. By default, MiniLM.
        size: the side of the pictures that the backbone sees. A checkpoint has its own.
        pretrained: whether to load weights. Configurations and tokenizers are always loaded.
    """

    def __init__(
        self,
        checkpoint: Path | str | None = None,
        template: str = "a photo of a {}.",
        backbone: str | None = None,
        text_encoder: Path | str | None = None,
        size: int = 224,
        pretrained: bool = True,
    ) -> None:
        super().__init__()
        if "{}" not in template:
            raise ValueError(f"template must have {{}} in it, got {template!r}")
        if backbone and checkpoint:
            raise ValueError("a checkpoint has its own backbone, so set only one of the two")
        if text_encoder and not backbone:
            raise ValueError("text_encoder is joined to a backbone, so set backbone too")
        self.encoders: Encoders
        if backbone:
            text_encoder = text_encoder or _TEXT_ENCODER
            self.encoders = JoinedEncoders(backbone, text_encoder, size, pretrained)
        else:
            self.encoders = CheckpointEncoders(checkpoint or _CHECKPOINT, pretrained)
        self.template, self.prepare = template, functools.partial(_with_caption, template)
        self.has_all_weights = pretrained and not backbone

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        return self.encoders.pretrained_parameters()

    def rate_groups(self) -> list[RateGroup]:
        return self.encoders.rate_groups()

    def save_configuration(self, folder: Path) -> None:
        option = "text_encoder" if isinstance(self.encoders, JoinedEncoders) else "checkpoint"
        self.encoders.save_configuration(folder / option)

    def _tokenize(self, captions: Sequence[str]) -> list[tuple[int, ...]]:
        """A caption that is too long loses its end."""
        tokenizer, max_tokens = self.encoders.tokenizer, self.encoders.max_tokens
        tokens = tokenizer(list(captions), truncation=True, max_length=max_tokens)
        return list(map(tuple, tokens.input_ids))

    def _embed_tokens(self, tokens: Sequence[tuple[int, ...]]) -> Tensor:
        batch = self.encoders.tokenizer.pad(
            {"input_ids": list(map(list, tokens))}, return_attention_mask=True, return_tensors="pt"
        ).to(self.device)
        return _unit_vectors(self.encoders.texts(batch.input_ids, batch.attention_mask))

    def loss(self, batch: dict[str, Any]) -> Loss:
        """The batch has "photo", [N, 3, H, W], and "caption", a list of N texts."""
        photos, captions = checked(batch["photo"]), batch["caption"]
        if isinstance(captions, str) or not photos or len(captions) != len(photos):
            raise ValueError(
                f"caption must be a list with a text for each of {len(photos)} photos, and at "
                f"least one, got {captions!r}"
            )
        tokens = self._tokenize(captions)
        rows = {caption: row for row, caption in enumerate(dict.fromkeys(tokens))}
        indices = torch.tensor([rows[caption] for caption in tokens], device=self.device)
        text_features = self._embed_tokens(list(rows)).index_select(0, indices)
        photo_features = _unit_vectors(self.encoders.pictures(photos))
        # A clamp in the graph would leave a temperature at the bound with no gradient.
        with torch.no_grad():
            self.encoders.logit_scale.clamp_(max=math.log(_MAX_SCALE))
        scale = self.encoders.logit_scale.exp()
        return contrastive_loss(photo_features, text_features, tokens, scale)

    @torch.no_grad()
    def embed_captions(self, captions: Sequence[str]) -> Tensor:
        """A unit vector for each caption as it is, without the template."""
        if isinstance(captions, str) or not captions:
            raise ValueError(f"captions must be a list of at least one, got {captions!r}")
        tokens = self._tokenize(captions)
        starts = range(0, len(tokens), _BATCH)
        return torch.cat([self._embed_tokens(tokens[start : start + _BATCH]) for start in starts])

    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """A unit vector for each label, in the template."""
        if isinstance(texts, str) or not texts:
            raise ValueError(f"texts must be a list of at least one, got {texts!r}")
        captions = [self.template.replace("{}", text) for text in texts]
        tokens = self.encoders.tokenizer(captions, verbose=False).input_ids
        max_tokens = self.encoders.max_tokens
        for caption, caption_tokens in zip(captions, tokens, strict=True):
            if len(caption_tokens) > max_tokens:
                raise ValueError(f"CLIP reads {max_tokens} tokens, and {caption!r} has more")
        return self.embed_captions(captions)

    def _embed_pictures(self, pictures: Sequence[Tensor]) -> Tensor:
        if not pictures:
            return _unit_vectors(self.encoders.logit_scale.new_empty(0, self.encoders.width))
        return _unit_vectors(self.encoders.pictures(pictures))

    @torch.no_grad()
    def embed_photo(self, photo: Tensor, boxes: Tensor | None = None) -> Tensor:
        """Unit vectors: [1, D] of the photo's centre square, or [N, D] of its [N, 4] `boxes`.

        A box is seen in the square round it, so that its object is not stretched.
        """
        if boxes is None:
            return self._embed_pictures(checked([photo]))
        (photo,), (boxes,) = checked([photo]), checked_boxes([boxes], 1)
        batches = squares_round(boxes.to(photo.device)).split(_BATCH)
        crops = (cut_photo(photo, batch, self.encoders.side) for batch in batches)
        return torch.cat([self._embed_pictures(list(batch)) for batch in crops])

    @torch.no_grad()
    def predict(
        self,
        photos: Sequence[Tensor],
        texts: Sequence[str] | Tensor = (),
        boxes: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """For each photo, each text's probability: [1, T], or for its [N, 4] `boxes` [N, T].

        `texts` may also be what `embed_texts` or `embed_captions` gave.
        """
        text_features = texts if isinstance(texts, Tensor) else self.embed_texts(texts)
        if boxes is None:
            embeddings = list(map(self.embed_photo, photos))
        else:
            embeddings = list(map(self.embed_photo, photos, checked_boxes(boxes, len(photos))))
        scale = self.encoders.logit_scale.exp()
        return [(scale * rows @ text_features.T).softmax(dim=1) for rows in embeddings]
