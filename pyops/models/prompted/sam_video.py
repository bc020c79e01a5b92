"""Following objects through a video with SAM 2 (Ravi et al., 2024), from transformers."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import pyops
from pyops.io.images import Size
from pyops.models.common.model import Model, checked
from pyops.models.common.object_prompt import ObjectPrompt
from pyops.models.prompted.attention import BLOCKED_ATTENTION
from pyops.models.prompted.hub import from_pretrained, model_from, preprocess
from pyops.ops._arguments import describe
from pyops.ops.rle import Rle

# SAM 2 takes a box as two points with these labels. Other points have 1 or 0.
_CORNER_LABELS = 2, 3


class Tracked(NamedTuple):
    """The objects on one frame, in the order of their prompts."""

    ids: list[int]
    #: [N, h, w], at the model's resolution.
    logits: Tensor
    #: The probability that each is in view. At 0.5 or less, its mask is empty.
    scores: Tensor
    #: The frame's (H, W).
    size: Size

    def masks(self) -> Tensor:
        """Bool, [N, H, W]."""
        return pyops.resize_masks(self.logits, self.size)

    def rles(self) -> list[Rle]:
        """The same masks as COCO RLE, made without their pixels."""
        return pyops.resize_masks_rle(self.logits, self.size)


class SAMVideo(Model):
    """`checkpoint` is a name on the Hugging Face hub, or a folder. `bfloat16` turns autocast on."""

    def __init__(
        self, checkpoint: Path | str = "facebook/sam2.1-hiera-tiny", bfloat16: bool = False
    ) -> None:
        super().__init__()
        family = from_pretrained(transformers.AutoConfig, checkpoint).model_type
        if family != "sam2_video":
            raise ValueError(
                f"checkpoint must be of SAM 2's video model, and {checkpoint} is of {family}"
            )
        attention = BLOCKED_ATTENTION if bfloat16 else "sdpa"
        self.net = model_from(
            transformers.Sam2VideoModel, checkpoint, attn_implementation=attention
        )
        self.processor = from_pretrained(transformers.AutoImageProcessor, checkpoint)
        self.uses_autocast = bfloat16

    def _start_session(self, prompts: Mapping[int, ObjectPrompt], size: Size) -> Any:
        weight, side = next(self.net.parameters()), self.net.config.image_size
        session = transformers.Sam2VideoInferenceSession(
            inference_device=weight.device,
            inference_state_device=weight.device,
            video_storage_device=weight.device,
            dtype=weight.dtype,
        )
        scale = side / torch.tensor(size).flip(0)
        for object_id, prompt in prompts.items():
            prompt.require_on(size)
            index = session.obj_id_to_idx(object_id)
            if prompt.mask is not None:
                mask = prompt.mask[None, None].float()
                coverage = F.interpolate(mask, (side, side), mode="bilinear", antialias=True)
                session.add_mask_inputs(index, 0, coverage >= 0.5)
                continue
            rows = [(*point, 1) for point in prompt.points]
            rows += [(*point, 0) for point in prompt.negative_points]
            if prompt.box is not None:
                x1, y1, x2, y2 = prompt.box
                rows = [(x1, y1, _CORNER_LABELS[0]), (x2, y2, _CORNER_LABELS[1]), *rows]
            points = torch.tensor([[rows]], dtype=torch.float32)
            inputs = {"point_coords": points[..., :2] * scale, "point_labels": points[..., 2].int()}
            session.add_point_inputs(index, 0, inputs)
        session.obj_with_new_inputs = list(prompts)
        return session

    def _forget(self, session: Any, latest: int) -> None:
        """Drops all that the frames after `latest` will not read. A session keeps everything.

        They read the prompted frame's memory and object pointer, and those of a few recent frames.
        """
        config = self.net.config
        lifetimes = {
            "maskmem_features": config.num_maskmem - 1,
            "maskmem_pos_enc": config.num_maskmem - 1,
            "object_pointer": config.max_object_pointers_in_encoder - 1,
        }
        session.processed_frames.clear()
        for index, outputs in session.output_dict_per_obj.items():
            session.frames_tracked_per_obj[index].clear()
            recent = outputs["non_cond_frame_outputs"]
            for number, output in list(recent.items()):
                age = latest - number
                recent[number] = {key: output[key] for key in lifetimes if age < lifetimes[key]}
                if not recent[number]:
                    del recent[number]

    @torch.inference_mode()
    def predict(
        self, frames: Iterable[Tensor], prompts: Mapping[int, ObjectPrompt]
    ) -> Iterator[Tracked]:
        """Follows each object from the first frame on. It takes one frame for each result.

        Args:
            frames: RGB in [0, 1], each [3, H, W]. To follow objects back in time, reverse them.
            prompts: by each object's id, where it is on the first frame.
        """
        if not prompts:
            raise ValueError("prompts must have at least one object")
        for number, frame in enumerate(frames):
            pixels = preprocess(self.processor, checked([frame]), self.net)["pixel_values"]
            if number == 0:
                size = frame.shape[1], frame.shape[2]
                session = self._start_session(prompts, size)
            elif frame.shape[1:] != size:
                raise ValueError(
                    f"frames must all be of shape {[3, *size]}, "
                    f"and frame {number} is {describe(frame)}"
                )
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_autocast):
                answer = self.net(session, frame_idx=number, frame=pixels)
            self._forget(session, number)
            scores = answer.object_score_logits.flatten().float().sigmoid()
            yield Tracked(list(prompts), answer.pred_masks[:, 0].float(), scores, size)
