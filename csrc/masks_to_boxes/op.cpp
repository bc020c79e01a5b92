#include "common/torch/call.h"
#include "masks_to_boxes/kernels.h"

namespace pyops::masks_to_boxes {
namespace {

Tensor masks_to_boxes(const Tensor& masks) {
  Call call("masks_to_boxes", masks);
  View view = call.view(masks, "masks", 3, "[N, H, W] or [N, 1, H, W]", Accept::kAny);
  call.require_plane("masks", view.size[1], view.size[2], 0);
  call.require(view.size[0] <= kMaxItems, "masks must have at most ", kMaxItems, " masks, got ",
               view.size[0]);
  // The kernels read along rows, so those should be the adjacent elements.
  const bool is_transposed = view.size[1] > 1 && view.stride[1] < view.stride[2];
  if (is_transposed) {
    std::swap(view.size[1], view.size[2]);
    std::swap(view.stride[1], view.stride[2]);
  }
  const auto boxes = call.empty({view.size[0], 4}, DType::Float32);
  if (view.size[0] > 0) compute({view, is_transposed, boxes.view.at<float>()}, call);
  return boxes.tensor;
}

const Registration kBoxes("masks_to_boxes", TORCH_BOX(&masks_to_boxes));

}  // namespace
}  // namespace pyops::masks_to_boxes
