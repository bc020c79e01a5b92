import math
from typing import Any

import torch
from torch import Tensor, nn

from pyops.ops._arguments import describe, sum_dtype
from pyops.ops.deformable_attention import LevelShapes, deformable_attention

_NAME = "MultiScaleDeformableAttention"


class MultiScaleDeformableAttention(nn.Module):
    """Deformable DETR's attention layer. It replaces `mmcv.ops.MultiScaleDeformableAttention`.

    It has that class's constructor, `forward`, `state_dict` and initial weights.

    Args:
        embed_dims: The number of channels of the queries, the values and the result.
        num_heads: The number of attention heads.
        num_levels: The number of feature maps.
        num_points: The number of samples that each query and head takes from each map.
        im2col_step: Ignored.
        dropout: The dropout probability before the residual connection.
        batch_first: Whether the batch is the first axis of the queries and values. By default it is
            the second.
        norm_cfg: Ignored, as in mmcv.
        init_cfg: Ignored.
        value_proj_ratio: The projected values have `embed_dims * value_proj_ratio` channels.

    Raises:
        ValueError: If `num_heads` does not divide both `embed_dims` and the projected values'
            channels.
    """

    def __init__(
        self,
        embed_dims: int = 256,
        num_heads: int = 8,
        num_levels: int = 4,
        num_points: int = 4,
        im2col_step: int = 64,
        dropout: float = 0.1,
        batch_first: bool = False,
        norm_cfg: dict[str, Any] | None = None,
        init_cfg: dict[str, Any] | None = None,
        value_proj_ratio: float = 1.0,
    ) -> None:
        super().__init__()
        value_dims = int(embed_dims * value_proj_ratio)
        if num_heads < 1 or embed_dims % num_heads or value_dims % num_heads:
            raise ValueError(
                f"{_NAME}: num_heads must divide embed_dims and embed_dims * value_proj_ratio, "
                f"got {num_heads}, {embed_dims} and {value_dims}"
            )
        self.embed_dims = embed_dims
        self.num_heads = num_heads
        self.num_levels = num_levels
        self.num_points = num_points
        self.im2col_step = im2col_step
        self.batch_first = batch_first
        self.norm_cfg = norm_cfg
        self.init_cfg = init_cfg

        points = num_heads * num_levels * num_points
        self.dropout = nn.Dropout(dropout)
        self.sampling_offsets = nn.Linear(embed_dims, 2 * points)
        self.attention_weights = nn.Linear(embed_dims, points)
        self.value_proj = nn.Linear(embed_dims, value_dims)
        self.output_proj = nn.Linear(value_dims, embed_dims)
        self.init_weights()

    @torch.no_grad()
    def init_weights(self) -> None:
        """Resets the weights to mmcv's initial ones.

        Each head then looks in its own direction, with equal weights on points that are 1, 2, ...
        cells away.
        """
        angles = torch.arange(self.num_heads, dtype=torch.float32) * (2 * math.pi / self.num_heads)
        directions = torch.stack([angles.cos(), angles.sin()], dim=1)
        directions /= directions.abs().amax(1, keepdim=True)
        distances = torch.arange(1, self.num_points + 1).repeat(self.num_levels)
        self.sampling_offsets.bias.copy_((directions[:, None] * distances[:, None]).flatten())
        nn.init.zeros_(self.sampling_offsets.weight)
        nn.init.zeros_(self.attention_weights.weight)
        nn.init.zeros_(self.attention_weights.bias)
        for projection in self.value_proj, self.output_proj:
            nn.init.xavier_uniform_(projection.weight)
            nn.init.zeros_(projection.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        identity: Tensor | None = None,
        query_pos: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        reference_points: Tensor | None = None,
        spatial_shapes: LevelShapes | None = None,
        level_start_index: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Attends from each query to the feature maps, and adds the residual.

        Args:
            query: `[Q, N, embed_dims]`, or `[N, Q, embed_dims]` with `batch_first`.
            key: Ignored.
            value: The cells of all levels, `[S, N, embed_dims]`, or `[N, S, embed_dims]` with
                `batch_first`. The default is `query`.
            identity: The residual, of `query`'s shape. The default is `query`.
            query_pos: A positional encoding to add to `query`.
            key_padding_mask: `[N, S]`, true at the cells that are padding.
            reference_points: Required. Points, `[N, Q, levels, 2]`, as (x, y), or boxes,
                `[N, Q, levels, 4]`, as (centre x, centre y, width, height). Each map spans 0 to 1.
            spatial_shapes: Required. Each level's (height, width), as a list or a tensor.
            level_start_index: The first cell of each level, `[levels]`. It is only checked.
            **kwargs: `residual` is an older name for `identity`. Other keywords are ignored.

        Returns:
            The updated queries, of `query`'s shape.

        Raises:
            TypeError: If `reference_points` or `spatial_shapes` is missing.
            ValueError: If either does not have `num_levels` levels.
        """
        if reference_points is None or spatial_shapes is None:
            raise TypeError(f"{_NAME}: reference_points and spatial_shapes are required, got None")
        value = query if value is None else value
        identity = kwargs.get("residual", identity)
        identity = query if identity is None else identity
        if query_pos is not None:
            query = query + query_pos
        if not self.batch_first:
            query, value = query.transpose(0, 1), value.transpose(0, 1)

        projected = self.value_proj(value)
        if key_padding_mask is not None:
            projected = projected.masked_fill(key_padding_mask[..., None].bool(), 0)
        weights = self._by_head(self.attention_weights(query)).softmax(3)
        attended = deformable_attention(
            self._by_head(projected),
            spatial_shapes,
            self._locations(query, reference_points, spatial_shapes),
            weights.reshape(*weights.shape[:3], self.num_levels, self.num_points),
            level_start_index=level_start_index,
        )
        output = self.output_proj(attended)
        return self.dropout(output if self.batch_first else output.transpose(0, 1)) + identity

    def _locations(self, query: Tensor, references: Tensor, shapes: LevelShapes) -> Tensor:
        """[N, Q, heads, levels, points, 2], in at least float32."""
        if not torch.jit.is_tracing():
            self._check_levels(query, references, shapes)
        offsets = self._by_head(self.sampling_offsets(query))
        offsets = offsets.to(sum_dtype(offsets))
        if references.shape[3] == 4:
            sizes = self._for_each_point(references[..., 2:])
            offsets = offsets / (2 * self.num_points) * sizes
        else:
            if not isinstance(shapes, Tensor):
                shapes = torch.tensor(shapes)
            sides = shapes.to(offsets.device, non_blocking=shapes.is_cpu).flip(1)
            offsets = offsets / self._for_each_point(sides[None, None])
        locations = self._for_each_point(references[..., :2]) + offsets
        return locations.reshape(*locations.shape[:3], self.num_levels, self.num_points, 2)

    def _by_head(self, features: Tensor) -> Tensor:
        """Splits the last of three axes. `unflatten` would fix the others in a traced ONNX file."""
        images, rows, channels = features.shape
        return features.reshape(images, rows, self.num_heads, channels // self.num_heads)

    def _check_levels(self, query: Tensor, references: Tensor, shapes: LevelShapes) -> None:
        if len(shapes) != self.num_levels:
            raise ValueError(
                f"{_NAME}: spatial_shapes must have {self.num_levels} levels, got {len(shapes)}"
            )
        leading = query.shape[0], query.shape[1], self.num_levels
        fits = references.dim() == 4 and references.shape[3] in (2, 4)
        pairs = zip(references.shape, leading, strict=False)
        if not fits or any(size != wanted and size != 1 for size, wanted in pairs):
            raise ValueError(
                f"{_NAME}: reference_points must have shape {list(leading)} and then 2 or 4, "
                f"got {describe(references)}"
            )

    def _for_each_point(self, pairs: Tensor) -> Tensor:
        """[N, Q, levels, 2] as [N, Q, 1, levels * points * 2]. Torch broadcasts pairs slowly."""
        repeated = pairs[:, :, None, :, None].expand(-1, -1, 1, self.num_levels, self.num_points, 2)
        return repeated.flatten(3)

    def extra_repr(self) -> str:
        return (
            f"num_heads={self.num_heads}, num_levels={self.num_levels}, "
            f"num_points={self.num_points}, batch_first={self.batch_first}"
        )
