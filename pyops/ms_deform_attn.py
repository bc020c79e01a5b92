"""`pyops.deformable_attention` under the names of Deformable DETR's CUDA extension.

Code that was written for that extension needs one changed import, and no build step:

    import pyops.ms_deform_attn as MSDA  # Was: import MultiScaleDeformableAttention as MSDA

`im2col_step` only splits the extension's batch into launches, so it is ignored.
"""

from torch import Tensor

from pyops.ops.deformable_attention import deformable_attention, deformable_attention_gradients

__all__ = [
    "MSDeformAttnFunction",
    "MultiScaleDeformableAttnFunction",
    "ms_deform_attn_backward",
    "ms_deform_attn_forward",
]


def ms_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int = 64,
) -> Tensor:
    """Runs [`pyops.deformable_attention`][], with the arguments in the extension's order.

    Args:
        value: The feature maps, `[N, S, heads, D]`.
        spatial_shapes: Each level's (height, width), `[levels, 2]`.
        level_start_index: The first cell of each level, `[levels]`.
        sampling_locations: Where to sample, `[N, Q, heads, levels, points, 2]`.
        attention_weights: Each sample's weight, `[N, Q, heads, levels, points]`.
        im2col_step: Ignored.

    Returns:
        `[N, Q, heads * D]`. Unlike the extension's result, it is differentiable.
    """
    return deformable_attention(
        value,
        spatial_shapes,
        sampling_locations,
        attention_weights,
        level_start_index=level_start_index,
    )


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    im2col_step: int = 64,
) -> list[Tensor]:
    """Computes the gradients of the forward function, for an autograd function of your own.

    Args:
        value: The feature maps, `[N, S, heads, D]`.
        spatial_shapes: Each level's (height, width), `[levels, 2]`.
        level_start_index: The first cell of each level, `[levels]`.
        sampling_locations: Where to sample, `[N, Q, heads, levels, points, 2]`.
        attention_weights: Each sample's weight, `[N, Q, heads, levels, points]`.
        grad_output: The gradient of the forward function's result, `[N, Q, heads * D]`.
        im2col_step: Ignored.

    Returns:
        The gradients of `value`, `sampling_locations` and `attention_weights`.
    """
    gradients = deformable_attention_gradients(
        grad_output, value, spatial_shapes, sampling_locations, attention_weights, level_start_index
    )
    return list(gradients)


class MSDeformAttnFunction:
    """Replaces the autograd function that Deformable DETR wraps its extension in.

    Its `apply` is [`pyops.ms_deform_attn.ms_deform_attn_forward`][]. The class is also exported as
    `MultiScaleDeformableAttnFunction`, its name in mmcv, detrex and Grounding DINO.
    """

    apply = staticmethod(ms_deform_attn_forward)


#: The name of that function in mmcv, detrex and Grounding DINO.
MultiScaleDeformableAttnFunction = MSDeformAttnFunction
