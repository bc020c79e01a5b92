#include <torch/csrc/stable/ops.h>

#include "nms/kernels.h"
#include "rotated_iou/arguments.h"

namespace pyops::nms {
namespace {

DType key_dtype(DType scores) {
  if (scores == DType::Float64) return DType::Int64;
  return scores == DType::Float32 ? DType::Int32 : DType::Int16;
}

// The indices of a stable, descending sort.
Tensor ranking(const Tensor& keys) {
  using torch::stable::detail::from, torch::stable::detail::to;
  StableIValue stack[] = {from(keys), from(std::optional<bool>(true)), from(int64_t(0)),
                          from(true)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::sort", "stable", stack, TORCH_ABI_VERSION));
  const Tensor sorted = to<Tensor>(stack[0]);  // Owning it frees it.
  return torch::stable::contiguous(to<Tensor>(stack[1]));
}

// `problem` has the boxes and the kind of suppression. This checks and adds the rest.
Tensor kept_indices(Call& call, Problem problem, const Tensor& scores,
                    const std::optional<Tensor>& classes, double threshold,
                    std::optional<int64_t> max_output) {
  const int64_t count = problem.boxes.size[0];
  const auto per_box = [&](const Tensor& tensor, const char* name, Accept accept) {
    const View view = call.view(tensor, name, 1, "[K]", accept);
    call.require(view.size[0] == count, name, " must have shape [", count,
                 "], one for each box, got ", ShapeOf{tensor});
    return view;
  };
  problem.scores = per_box(scores, "scores", Accept::kFloat);
  if (classes) problem.classes = per_box(*classes, "idxs", Accept::kAny);
  call.require(threshold == threshold, "iou_threshold must be a number, got nan");
  call.require(max_output.value_or(0) >= 0, "max_output must be None or at least 0, got ",
               max_output.value_or(0));
  problem.threshold = threshold;
  problem.max_kept = int(std::min(count, max_output.value_or(count)));

  auto kept = call.empty({problem.max_kept}, DType::Int64);
  if (problem.max_kept == 0) return kept.tensor;
  std::optional<Tensor> order;
  const auto rank = [&](const WriteKeys& write_keys) {
    const auto keys = call.empty({count}, key_dtype(problem.scores.dtype));
    write_keys(keys.view.data);
    return static_cast<const int64_t*>(order.emplace(ranking(keys.tensor)).data_ptr());
  };
  problem.kept = kept.view.at<int64_t>();
  return torch::stable::narrow(kept.tensor, 0, 0, suppress(problem, call, rank));
}

Tensor nms(const Tensor& boxes, const Tensor& scores, std::optional<Tensor> classes,
           double threshold, std::optional<int64_t> max_output) {
  Call call(classes ? "batched_nms" : "nms", boxes);
  Problem problem{};
  problem.boxes = call.boxes(boxes, "boxes", 4);
  problem.greedy = true;
  return kept_indices(call, problem, scores, classes, threshold, max_output);
}

Tensor nms_rotated(const Tensor& boxes, const Tensor& scores, std::optional<Tensor> classes,
                   double threshold, std::string overlap, bool greedy,
                   std::optional<int64_t> max_output) {
  Call call("nms_rotated", boxes);
  Problem problem{};
  problem.boxes = call.boxes(boxes, "boxes", 5);
  problem.overlap = rotated_iou::overlap_named(call, overlap);
  problem.greedy = greedy;
  return kept_indices(call, problem, scores, classes, threshold, max_output);
}

const Registration kNms("nms", TORCH_BOX(&nms));
const Registration kNmsRotated("nms_rotated", TORCH_BOX(&nms_rotated));

}  // namespace
}  // namespace pyops::nms
