#include "common/torch/call.h"
#include "resize_masks/kernels.h"

namespace pyops::resize_masks {
namespace {

Tensor resize(const Tensor& masks, int64_t height, int64_t width, double threshold,
              int64_t padded_height, int64_t padded_width, int64_t input_height,
              int64_t input_width) {
  Call call("resize_masks", masks);
  const View source = call.view(masks, "masks", 4, "[N, C, h, w]");
  const double count = double(source.size[0]) * double(source.size[1]);
  call.require(count <= kMaxItems, "there must be at most ", kMaxItems, " masks, got ", count);
  call.require_plane("masks", source.size[2], source.size[3], 1);
  call.require_plane("image_size", height, width, 0);
  call.require(is_finite(threshold), "threshold must be finite, got ", threshold);
  const int least = height * width > 0;
  call.require_sides("padded_size", padded_height, padded_width, least);
  call.require_sides("input_size", input_height, input_width, least);
  call.require(input_height <= padded_height && input_width <= padded_width,
               "input_size must fit in padded_size, ", padded_height, " x ", padded_width, ", got ",
               input_height, " x ", input_width);

  const auto images = call.empty({source.size[0], source.size[1], height, width}, DType::Bool);
  const Crop down{int(padded_height), int(input_height)};
  const Crop across{int(padded_width), int(input_width)};
  if (images.tensor.numel() > 0) forward({source, images.view, down, across, threshold}, call);
  return images.tensor;
}

const Registration kResize("resize_masks", TORCH_BOX(&resize));

}  // namespace
}  // namespace pyops::resize_masks
