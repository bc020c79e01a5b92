from torch import Tensor, nn

from pyops.ops._arguments import Boxes, Size
from pyops.ops.roi_pool import roi_pool


class RoIPool(nn.Module):
    """`pyops.roi_pool` as a module, in place of `torchvision.ops.RoIPool`."""

    def __init__(self, output_size: Size, spatial_scale: float) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"
