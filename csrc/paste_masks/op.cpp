#include "common/torch/call.h"
#include "paste_masks/kernels.h"

namespace pyops::paste_masks {
namespace {

// Fills in a Problem's boxes and convention, for `count` masks.
Problem describe(const Call& call, const Tensor& boxes, int64_t count,
                 const std::string& convention) {
  call.require(convention == "detectron2" || convention == "torchvision",
               "convention must be 'detectron2' or 'torchvision', got '", convention, "'");
  call.require(count <= kMaxItems, "there must be at most ", kMaxItems, " masks, got ", count);
  Problem problem{};
  problem.convention =
      convention == "detectron2" ? Convention::kDetectron2 : Convention::kTorchvision;
  problem.boxes = call.view(boxes, "boxes", 2, "[N, 4]");
  call.require(problem.boxes.size[0] == count && problem.boxes.size[1] == 4,
               "boxes must have shape [", count, ", 4], one per mask, got ", ShapeOf{boxes});
  return problem;
}

void require_plane(const Call& call, const char* name, int64_t height, int64_t width,
                   int64_t least) {
  call.require_sides(name, height, width, least);
  call.require(height * width <= kMaxPixels, name, " must have at most ", kMaxPixels,
               " pixels, got ", height, " x ", width);
}

Tensor paste(const Tensor& masks, const Tensor& boxes, int64_t height, int64_t width,
             std::optional<double> threshold, const std::string& convention) {
  Call call("paste_masks", masks);
  const View source = call.view(masks, "masks", 3, "[N, h, w] or [N, 1, h, w]");
  Problem problem = describe(call, boxes, source.size[0], convention);
  require_plane(call, "masks", source.size[1], source.size[2], 1);
  require_plane(call, "image_size", height, width, 0);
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
  require_plane(call, "masks", mask_height, mask_width, 1);
  require_plane(call, "grad", images.size[1], images.size[2], 0);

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
