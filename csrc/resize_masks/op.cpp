#include <torch/csrc/stable/ops.h>

#include "resize_masks/arguments.h"

namespace pyops::resize_masks {
namespace {

bool is_empty(const Problem& problem) { return problem.count() == 0 || problem.pixels() == 0; }

Tensor threshold_all(const Tensor& masks, const std::optional<Tensor>& boxes, double threshold,
                     Sides down, Sides across) {
  Call call("resize_masks", masks);
  const Problem problem = describe(call, masks, threshold, down, across, boxes);
  const auto images =
      call.empty({masks.size(0), masks.size(1), down.image, across.image}, DType::Bool);
  if (!is_empty(problem)) threshold_masks(problem, images.view.at<bool>(), call);
  return images.tensor;
}

Tensor resize(const Tensor& masks, int64_t height, int64_t width, double threshold,
              int64_t padded_height, int64_t padded_width, int64_t input_height,
              int64_t input_width, Offset input_top, Offset input_left) {
  return threshold_all(masks, std::nullopt, threshold,
                       {height, padded_height, input_height, input_top},
                       {width, padded_width, input_width, input_left});
}

Tensor resize_in_boxes(const Tensor& masks, const Tensor& boxes, int64_t height, int64_t width,
                       double threshold, int64_t padded_height, int64_t padded_width,
                       int64_t input_height, int64_t input_width, Offset input_top,
                       Offset input_left) {
  return threshold_all(masks, boxes, threshold, {height, padded_height, input_height, input_top},
                       {width, padded_width, input_width, input_left});
}

std::tuple<Tensor, Tensor, Tensor, Tensor> measure(const Tensor& masks, double stability_offset,
                                                   int64_t height, int64_t width, double threshold,
                                                   int64_t padded_height, int64_t padded_width,
                                                   int64_t input_height, int64_t input_width,
                                                   Offset input_top, Offset input_left) {
  Call call("mask_statistics", masks);
  const Problem problem =
      describe(call, masks, threshold, {height, padded_height, input_height, input_top},
               {width, padded_width, input_width, input_left});
  call.require(stability_offset >= 0 && is_finite(stability_offset),
               "stability_offset must be finite and not negative, got ", stability_offset);

  const Shape each_mask{masks.size(0), masks.size(1)};
  auto areas = call.empty(each_mask, DType::Int64);
  auto boxes = call.empty({masks.size(0), masks.size(1), 4}, DType::Float32);
  auto mean_scores = call.empty(each_mask, acc_dtype(problem.masks.dtype));
  auto stability = call.empty(each_mask, acc_dtype(problem.masks.dtype));
  if (is_empty(problem)) {
    for (auto* result : {&areas, &boxes, &mean_scores, &stability}) {
      torch::stable::zero_(result->tensor);
    }
  } else {
    measure_masks(problem,
                  {stability_offset, areas.view.at<int64_t>(), boxes.view.at<float>(),
                   mean_scores.view.data, stability.view.data},
                  call);
  }
  return {areas.tensor, boxes.tensor, mean_scores.tensor, stability.tensor};
}

std::tuple<Tensor, Tensor, Tensor> merge(const Tensor& masks, const Tensor& scores,
                                         const std::string& activation, int64_t height,
                                         int64_t width, double threshold, int64_t padded_height,
                                         int64_t padded_width, int64_t input_height,
                                         int64_t input_width, Offset input_top, Offset input_left) {
  Call call("merge_masks", masks);
  const Problem problem =
      describe(call, masks, threshold, {height, padded_height, input_height, input_top},
               {width, padded_width, input_width, input_left});
  const Shape each_mask{masks.size(0), masks.size(1)};
  const View weights = call.view(scores, "scores", 2, "[N, C]");
  call.require(shape_of(scores) == each_mask, "scores must have shape ", ShapeOf{each_mask},
               ", one per mask, got ", ShapeOf{scores});
  const auto function =
      call.choice<Activation>("activation", activation, {"sigmoid", "identity", "step"});

  auto indices = call.empty({masks.size(0), height, width}, DType::Int64);
  auto inside = call.empty({masks.size(0), height, width}, DType::Bool);
  auto areas = call.empty({masks.size(0), Merge::kAreaKinds, masks.size(1)}, DType::Int64);
  torch::stable::zero_(areas.tensor);
  if (is_empty(problem)) {
    torch::stable::fill_(indices.tensor, -1);
    torch::stable::zero_(inside.tensor);
  } else {
    merge_masks(problem,
                {weights, function, indices.view.at<int64_t>(), inside.view.at<bool>(),
                 areas.view.at<int64_t>()},
                call);
  }
  return {indices.tensor, inside.tensor, areas.tensor};
}

const Registration kResize("resize_masks", TORCH_BOX(&resize));
const Registration kInBoxes("resize_masks_in_boxes", TORCH_BOX(&resize_in_boxes));
const Registration kMeasure("mask_statistics", TORCH_BOX(&measure));
const Registration kMerge("merge_masks", TORCH_BOX(&merge));

}  // namespace
}  // namespace pyops::resize_masks
