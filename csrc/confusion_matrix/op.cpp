#include "common/torch/pixels.h"
#include "confusion_matrix/kernels.h"

namespace pyops::confusion_matrix {
namespace {

// Bins are indexed by 32-bit integers. At this limit the matrix takes 8 GiB.
constexpr int64_t kMaxCountedClasses = 1 << 15;

Tensor upsample_argmax(const Tensor& input, int64_t height, int64_t width, bool align_corners) {
  Call call("upsample_argmax", input);
  const int64_t images = call.view(input, "input", 4, "[N, C, h, w]").size[0];
  call.require_sides("size", height, width, 0);
  PixelGrid grid(call, "size", {images, height, width});
  const Logits logits = grid.logits(input, "input", align_corners, 1);
  const auto classes = call.empty(grid.shape(), DType::Int64);
  if (logits.pixels() > 0) argmax(logits, classes.view.at<int64_t>(), call);
  return classes.tensor;
}

Tensor counts(const Tensor& prediction, const Tensor& target, int64_t classes,
              std::optional<int64_t> ignore_index, bool align_corners) {
  Call call("confusion_matrix", prediction);
  call.require(classes >= 1 && classes <= kMaxCountedClasses, "num_classes must be from 1 to ",
               kMaxCountedClasses, ", got ", classes);
  PixelGrid grid(call, "target", shape_of(target));
  Problem problem{};
  if (call.dtype(prediction, "prediction", Accept::kAny) < DType::Bool) {
    call.require(prediction.dim() > target.dim(),
                 "a floating prediction must be logits, with one more dimension than target, got ",
                 ShapeOf{prediction}, " and ", ShapeOf{target});
    problem.logits = grid.logits(prediction, "prediction", align_corners, 1);
    const bool is_binary = problem.logits.classes() == 1;
    call.require(!is_binary || classes == 2,
                 "num_classes must be 2 for logits of one channel, got ", classes);
    call.require(is_binary || problem.logits.classes() == classes, "prediction must have ", classes,
                 " classes in dimension 1, got ", ShapeOf{prediction});
  } else {
    problem.prediction = grid.labels(prediction, WrongValue::kPrediction, classes, std::nullopt);
  }
  problem.target = grid.labels(target, WrongValue::kTarget, classes, ignore_index);
  const auto result = call.empty({problem.bins()}, DType::Int64);
  problem.counts = result.view.at<int64_t>();
  call.run_checked(count, problem);
  return result.tensor;
}

const Registration kArgmax("upsample_argmax", TORCH_BOX(&upsample_argmax));
const Registration kCounts("confusion_counts", TORCH_BOX(&counts));

}  // namespace
}  // namespace pyops::confusion_matrix
