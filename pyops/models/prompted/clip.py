"""Zero-shot labels by CLIP (Radford et al., 2021), from transformers."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torchvision.ops import box_convert

from pyops.models.common.crops import cut_photo
from pyops.models.common.model import Model, checked, checked_boxes
from pyops.models.prompted.hub import from_pretrained, model_from, preprocess

_BATCH = 32


class CLIP(Model):
    """`checkpoint` is a name on the Hugging Face hub, or a folder. Each text replaces the {} in
    `template`.
    """

    #: It has no fixed categories.
    names = ()

    def __init__(
        self,
        checkpoint: Path | str = "openai/clip-vit-base-patch32",
        template: str = "a photo of a {}.",
    ) -> None:
        super().__init__()
        if "{}" not in template:
            raise ValueError(f"template must have {{}} in it, got {template!r}")
        self.net, self.template = model_from(transformers.CLIPModel, checkpoint), template
        self.processor = from_pretrained(transformers.AutoImageProcessor, checkpoint)
        self.tokenizer = from_pretrained(transformers.AutoTokenizer, checkpoint)

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> Tensor:
        """A unit vector for each text."""
        if isinstance(texts, str) or not texts:
            raise ValueError(f"texts must be a list of at least one, got {texts!r}")
        filled = [self.template.replace("{}", text) for text in texts]
        tokens = self.tokenizer(filled, padding=True, return_tensors="pt").to(self.net.device)
        lengths = tokens.attention_mask.sum(dim=1)
        max_tokens = self.net.config.text_config.max_position_embeddings
        if lengths.max() > max_tokens:
            longest = filled[lengths.argmax()]
            raise ValueError(f"CLIP reads {max_tokens} tokens, and {longest!r} has more")
        return F.normalize(self.net.get_text_features(**tokens).pooler_output)

    def _embed_pictures(self, pictures: list[Tensor]) -> Tensor:
        pixels = preprocess(self.processor, pictures, self.net)["pixel_values"]
        return F.normalize(self.net.get_image_features(pixels).pooler_output)

    def _embed_boxes(self, photo: Tensor, boxes: Tensor) -> Tensor:
        """Embeds the square round each box, so that the object is not stretched."""
        squares = box_convert(boxes.to(photo.device), "xyxy", "cxcywh")
        squares[:, 2:] = squares[:, 2:].amax(dim=1, keepdim=True)
        squares = box_convert(squares, "cxcywh", "xyxy")
        side = self.net.config.vision_config.image_size
        parts = [
            self._embed_pictures(list(cut_photo(photo, batch, side)))
            for batch in squares.split(_BATCH)
            if len(batch)
        ]
        return torch.cat([self.net.logit_scale.new_empty(0, self.net.projection_dim), *parts])

    @torch.no_grad()
    def predict(
        self,
        photos: Sequence[Tensor],
        texts: Sequence[str] | Tensor = (),
        boxes: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """For each photo, each text's probability: [1, T], or for its [N, 4] `boxes` [N, T].

        `texts` may also be what `embed_texts` gave.
        """
        text_features = texts if isinstance(texts, Tensor) else self.embed_texts(texts)
        if boxes is None:
            embeddings = [self._embed_pictures([photo]) for photo in checked(photos)]
        else:
            boxes = checked_boxes(boxes, len(photos))
            embeddings = list(map(self._embed_boxes, checked(photos), boxes))
        scale = self.net.logit_scale.exp()
        return [(scale * rows @ text_features.T).softmax(dim=1) for rows in embeddings]
