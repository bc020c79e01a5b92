from torch import Tensor, nn

from pyops.ops._arguments import Boxes, Size, pair
from pyops.ops.roi_align import roi_align


class RoIAlign(nn.Module):
    """[`pyops.roi_align`][] as a module. It replaces `torchvision.ops.RoIAlign`.

    Args:
        output_size: The number of bins, as (height, width) or one integer for both.
        spatial_scale: The factor from box coordinates to the input's pixels.
        sampling_ratio: The number of samples in a bin along each axis. If it is not positive, it
            follows the bin's size.
        aligned: Whether pixel centres are at half-integer coordinates.
    """

    def __init__(
        self, output_size: Size, spatial_scale: float, sampling_ratio: int, aligned: bool = False
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio
        self.aligned = aligned

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        """Pools each box.

        Args:
            input: Feature maps, `[N, C, H, W]`.
            rois: A `[K, 5]` tensor of (batch index, x1, y1, x2, y2), or a list with one `[L, 4]`
                tensor for each image.

        Returns:
            The pooled features, `[K, C, height, width]`.
        """
        return roi_align(
            input, rois, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}"
        )


class MMCVRoIAlign(RoIAlign):
    """[`pyops.nn.RoIAlign`][] with the constructor and defaults of `mmcv.ops.RoIAlign`.

    Use it as the `roi_layer` of an mmdetection config.

    Args:
        output_size: The number of bins, as (height, width) or one integer for both.
        spatial_scale: The factor from box coordinates to the input's pixels.
        sampling_ratio: The number of samples in a bin along each axis. With 0 it follows the bin's
            size.
        pool_mode: It must be `"avg"`.
        aligned: Whether pixel centres are at half-integer coordinates.
        use_torchvision: Ignored.

    Raises:
        ValueError: If `pool_mode` is not `"avg"`.
    """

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
