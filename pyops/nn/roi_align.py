from torch import Tensor, nn

from pyops.ops._arguments import Boxes, Size, pair
from pyops.ops.roi_align import roi_align


class RoIAlign(nn.Module):
    """`pyops.roi_align` as a module, in place of `torchvision.ops.RoIAlign`."""

    def __init__(
        self, output_size: Size, spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        return roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        )


class MMCVRoIAlign(RoIAlign):
    """`RoIAlign` with the constructor of `mmcv.ops.RoIAlign`, for mmdetection's configs."""

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        pool_mode: str = "avg",
        aligned: bool = True,
        use_torchvision: bool = False,  # It only chooses between kernels that agree.
    ) -> None:
        if pool_mode != "avg":
            raise ValueError(f"MMCVRoIAlign: pool_mode must be 'avg', got {pool_mode!r}")
        bins = pair("MMCVRoIAlign", "output_size", output_size)
        super().__init__(bins, float(spatial_scale), int(sampling_ratio), aligned)
