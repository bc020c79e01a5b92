#include "paste_masks/arguments.h"

namespace pyops::paste_masks {
namespace {

Tensor paste(const Tensor& masks, const Tensor& boxes, int64_t height, int64_t width,
             std::optional<double> threshold, const std::string& convention) {
  Call call("paste_masks", masks);
  Problem problem = describe_forward(call, masks, boxes, threshold.value_or(0), convention);
  call.require_plane("image_size", height, width, 0);
  const auto images = call.empty({problem.masks.size[0], height, width},
                                 threshold ? DType::Bool : problem.masks.dtype);
  problem.images = images.view;
  if (images.tensor.numel() > 0) forward(problem, call);
  return images.tensor;
}

Tensor gradient(const Tensor& grad, const Tensor& boxes, int64_t mask_height, int64_t mask_width,
                const std::string& convention) {
  Call call("paste_masks_backward", grad);
  const View images = call.view(grad, "grad", 3, "[N, H, W]");
  Problem problem = describe(call, boxes, images.size[0], convention);
  call.require_plane("masks", mask_height, mask_width, 1);
  call.require_plane("grad", images.size[1], images.size[2], 0);

  const auto masks = call.empty({images.size[0], mask_height, mask_width}, images.dtype);
  problem.masks = masks.view;
  problem.images = images;
  backward(problem, call);
  return masks.tensor;
}

const Registration kPaste("paste_masks", TORCH_BOX(&paste));
const Registration kGradient("paste_masks_backward", TORCH_BOX(&gradient));

}  // namespace
}  // namespace pyops::paste_masks
