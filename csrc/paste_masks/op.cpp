#include "common/torch/call.h"
#include "paste_masks/kernels.h"

namespace pyops::paste_masks {
namespace {

// Fills in a Problem's boxes and convention, for `count` masks.
Problem describe(const Call& call, const Tensor& boxes, int64_t count,
                 const std::string& convention) {
  call.require(count <= kMaxItems, "there must be at most ", kMaxItems, " masks, got ", count);
  Problem problem{};
  problem.convention =
      call.choice<Convention>("convention", convention, {"detectron2", "torchvision"});
  problem.boxes = call.view(boxes, "boxes", 2, "[N, 4]");
  call.require(problem.boxes.size[0] == count && problem.boxes.size[1] == 4,
               "boxes must have shape [", count, ", 4], one per mask, got ", ShapeOf{boxes});
  return problem;
}

Tensor paste(const Tensor& masks, const Tensor& boxes, int64_t height, int64_t width,
             std::optional<double> threshold, const std::string& convention) {
  Call call("paste_masks", masks);
  const View source = call.view(masks, "masks", 3, "[N, h, w] or [N, 1, h, w]");
  Problem problem = describe(call, boxes, source.size[0], convention);
  call.require_plane("masks", source.size[1], source.size[2], 1);
  call.require_plane("image_size", height, width, 0);
  problem.threshold = threshold.value_or(0);
  call.require(is_finite(problem.threshold), "threshold must be finite or None, got ",
               problem.threshold);

  const auto images =
      call.empty({source.size[0], height, width}, threshold ? DType::Bool : source.dtype);
  problem.masks = source;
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
