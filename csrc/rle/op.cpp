#include <torch/csrc/stable/ops.h>

#include "paste_masks/arguments.h"
#include "resize_masks/arguments.h"
#include "rle/kernels.h"

namespace pyops::rle {
namespace {

// One tensor holds the spans and then the edges, so that one copy brings both from a GPU.
std::pair<Tensor, Edges> allocate(const Call& call, const char* name, const View& images,
                                  int64_t capacity) {
  call.require_sides(name, images.size[1], images.size[2], 0);
  call.require(images.size[1] * images.size[2] <= kMaxMaskPixels, name, " must have at most ",
               kMaxMaskPixels, " pixels, got ", images.size[1], " x ", images.size[2]);
  call.require(capacity >= 0 && capacity <= kMaxItems, "the masks must have at most ", kMaxItems,
               " runs in all, got ", capacity);
  const auto result = call.empty({2 * images.size[0] + capacity}, DType::Int32);
  return {result.tensor,
          {result.view.at<int>(), result.view.at<int>(2 * images.size[0]), int(capacity)}};
}

Tensor dense_edges(const Tensor& masks, int64_t capacity) {
  Call call("encode_rle", masks);
  const View view = call.view(masks, "masks", 3, "[N, H, W] or [N, 1, H, W]", Accept::kMask);
  const auto [tensor, edges] = allocate(call, "masks", view, capacity);
  of_dense(view, edges, call);
  return tensor;
}

Tensor pasted_edges(const Tensor& masks, const Tensor& boxes, int64_t height, int64_t width,
                    double threshold, const std::string& convention, int64_t capacity) {
  Call call("paste_masks_rle", masks);
  auto problem = paste_masks::describe_forward(call, masks, boxes, threshold, convention);
  problem.images = {nullptr, {problem.masks.size[0], height, width, 1}, {}, DType::Bool};
  const auto [tensor, edges] = allocate(call, "image_size", problem.images, capacity);
  of_pasted(problem, edges, call);
  return tensor;
}

Tensor resized_edges(const Tensor& masks, const std::optional<Tensor>& boxes, int64_t capacity,
                     int64_t height, int64_t width, double threshold, int64_t padded_height,
                     int64_t padded_width, int64_t input_height, int64_t input_width,
                     resize_masks::Offset input_top, resize_masks::Offset input_left) {
  Call call("resize_masks_rle", masks);
  const auto problem = resize_masks::describe(
      call, masks, threshold, {height, padded_height, input_height, input_top},
      {width, padded_width, input_width, input_left}, boxes);
  const View images{nullptr, {problem.count(), height, width, 1}, {}, DType::Bool};
  auto [tensor, edges] = allocate(call, "image_size", images, capacity);
  if (problem.count() == 0 || problem.pixels() == 0) return torch::stable::zero_(tensor);
  of_resized(problem, edges, call);
  return tensor;
}

const Registration kDense("dense_edges", TORCH_BOX(&dense_edges));
const Registration kPasted("pasted_edges", TORCH_BOX(&pasted_edges));
const Registration kResized("resized_edges", TORCH_BOX(&resized_edges));

}  // namespace
}  // namespace pyops::rle
