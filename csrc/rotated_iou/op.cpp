#include "rotated_iou/arguments.h"

namespace pyops::rotated_iou {
namespace {

Tensor box_iou_rotated(const Tensor& first, const Tensor& second, std::string overlap_name) {
  Call call("box_iou_rotated", first);
  const View a = call.boxes(first, "a", 5), b = call.boxes(second, "b", 5);
  const Overlap overlap = overlap_named(call, overlap_name);
  const DType dtype = acc_dtype(b.dtype == DType::Float64 ? b.dtype : a.dtype);
  const auto result = call.empty({a.size[0], b.size[0]}, dtype);
  if (result.tensor.numel() > 0) compute({a, b, overlap, result.view}, call);
  return result.tensor;
}

const Registration kIou("box_iou_rotated", TORCH_BOX(&box_iou_rotated));

}  // namespace
}  // namespace pyops::rotated_iou
