from torch import Tensor, nn

from pyops.ops._arguments import Boxes, Size
from pyops.ops.roi_pool import roi_pool


class RoIPool(nn.Module):
    """[`pyops.roi_pool`][] as a module. It replaces `torchvision.ops.RoIPool`.

    Args:
        output_size: The number of bins, as (height, width) or one integer for both.
        spatial_scale: The factor from box coordinates to the input's pixels.
    """

    def __init__(self, output_size: Size, spatial_scale: float) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        """Pools each box.

        Args:
            input: Feature maps, `[N, C, H, W]`.
            rois: A `[K, 5]` tensor of (batch index, x1, y1, x2, y2), or a list with one `[L, 4]`
                tensor for each image.

        Returns:
            The pooled features, `[K, C, height, width]`.
        """
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"
