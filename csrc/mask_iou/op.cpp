#include "common/torch/call.h"
#include "mask_iou/kernels.h"

namespace pyops::mask_iou {
namespace {

Tensor mask_iou(const Tensor& first, const Tensor& second) {
  Call call("mask_iou", first);
  const View a = call.view(first, "a", 3, "[N, H, W] or [N, 1, H, W]", Accept::kMask);
  const View b = call.view(second, "b", 3, "[M, H, W] or [M, 1, H, W]", Accept::kMask);
  call.require(a.size[1] == b.size[1] && a.size[2] == b.size[2],
               "a and b must have one height and width, got ", ShapeOf{first}, " and ",
               ShapeOf{second});
  call.require_plane("a", a.size[1], a.size[2], 0);
  call.require(std::max(a.size[0], b.size[0]) <= kMaxItems, "a and b must have at most ", kMaxItems,
               " masks, got ", a.size[0], " and ", b.size[0]);
  const auto result = call.empty({a.size[0], b.size[0]}, DType::Float32);
  if (result.tensor.numel() > 0) compute({a, b, result.view.at<float>()}, call);
  return result.tensor;
}

const Registration kIou("mask_iou", TORCH_BOX(&mask_iou));

}  // namespace
}  // namespace pyops::mask_iou
