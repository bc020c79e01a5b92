#include "common/torch/pixels.h"
#include "cross_entropy/kernels.h"

namespace pyops::cross_entropy {
namespace {

// The arguments that forward and backward share.
struct Arguments {
  const Tensor &input, &target;
  const std::optional<Tensor>&weight, &pixel_weight;
  int64_t ignore_index;
  const std::string& reduction;
  double smoothing;
  std::optional<bool> align_corners;  // Absent unless the logits may be resized.
};

Problem describe(Call& call, PixelGrid& grid, const Arguments& given) {
  call.require(given.smoothing >= 0 && given.smoothing <= 1,
               "label_smoothing must be from 0 to 1, got ", given.smoothing);
  call.dtype(given.target, "target",
             Accept::kLabel);  // First, as probabilities have another shape.

  Problem problem{};
  problem.reduction =
      call.choice<Reduction>("reduction", given.reduction, {"none", "sum", "mean", "mean_all"});
  problem.smoothing = given.smoothing;
  problem.logits = grid.logits(given.input, "input", given.align_corners);
  const int classes = problem.logits.classes();
  problem.target = grid.labels(given.target, WrongValue::kTarget, classes, given.ignore_index);
  if (given.weight) {
    const View weight = call.view(*given.weight, "weight", 1, "[C]");
    call.require(weight.size[0] == classes, "weight must have shape [", classes,
                 "], one for each class, got ", ShapeOf{*given.weight});
    const DType dtype = acc_dtype(problem.logits.values.dtype);
    const bool usable = weight.dtype == dtype && weight.stride[0] == 1;
    problem.weight = usable ? weight.data : call.copy(*given.weight, dtype).data_ptr();
  }
  if (given.pixel_weight) {
    problem.pixel_weight = grid.map(*given.pixel_weight, "pixel_weight", Accept::kFloatOrMask);
  }
  return problem;
}

Shape loss_shape(const Problem& problem, const PixelGrid& grid) {
  return problem.reduction == Reduction::kNone ? grid.shape() : Shape{};
}

// The loss, what backward needs, and the gradient for an upstream gradient of 1. That is empty
// unless `gradient_channels_last` asks for it and the kernel can write it on the way. It then
// takes the place of the statistics.
std::tuple<Tensor, Tensor, Tensor, Tensor> loss(const Tensor& input, const Tensor& target,
                                                std::optional<Tensor> weight,
                                                std::optional<Tensor> pixel_weight,
                                                int64_t ignore_index, const std::string& reduction,
                                                double smoothing, std::optional<bool> align_corners,
                                                std::optional<bool> gradient_channels_last,
                                                bool for_backward) {
  Call call(align_corners ? "upsample_cross_entropy" : "cross_entropy", input);
  PixelGrid grid(call, "target", shape_of(target));
  Problem problem = describe(
      call, grid,
      {input, target, weight, pixel_weight, ignore_index, reduction, smoothing, align_corners});

  const bool with_gradient = kForwardWritesGradient && gradient_channels_last && for_backward &&
                             problem.reduction != Reduction::kNone && !problem.logits.resized;
  const bool with_statistics = for_backward && !with_gradient;
  const DType dtype = acc_dtype(problem.logits.values.dtype);
  const auto loss = call.empty(loss_shape(problem, grid), dtype);
  const auto statistics = call.empty({2, with_statistics ? problem.logits.pixels() : 0}, dtype);
  const auto totals = call.empty({2}, DType::Float64);
  problem.loss = loss.view.data;
  problem.statistics = with_statistics ? statistics.view.data : nullptr;
  problem.totals = totals.view.at<Totals>();

  const DType logit_dtype = problem.logits.values.dtype;
  const Tensor gradient =
      with_gradient ? call.empty(shape_of(input), logit_dtype, *gradient_channels_last).tensor
                    : call.empty({0}, logit_dtype).tensor;
  if (gradient.numel() > 0) problem.gradient = grid.like_logits(gradient, logit_dtype);
  call.run_checked(forward, problem);
  return {loss.tensor, statistics.tensor, totals.tensor, gradient};
}

Tensor gradient(const Tensor& grad, const Tensor& statistics, const Tensor& totals,
                bool channels_last, const Tensor& input, const Tensor& target,
                std::optional<Tensor> weight, std::optional<Tensor> pixel_weight,
                int64_t ignore_index, const std::string& reduction, double smoothing,
                std::optional<bool> align_corners) {
  Call call("cross_entropy_backward", input);
  PixelGrid grid(call, "target", shape_of(target));
  Problem problem = describe(
      call, grid,
      {input, target, weight, pixel_weight, ignore_index, reduction, smoothing, align_corners});

  const DType dtype = problem.logits.values.dtype;
  problem.statistics =
      call.saved(statistics, "statistics", {2, problem.logits.pixels()}, acc_dtype(dtype));
  problem.totals = static_cast<Totals*>(call.saved(totals, "totals", {2}, DType::Float64));
  problem.upstream = problem.reduction == Reduction::kNone ? grid.map(grad, "grad", Accept::kFloat)
                                                           : call.view(grad, "grad", 0, "[]");
  call.require(problem.upstream.dtype == acc_dtype(dtype), "grad must be ",
               name_of(acc_dtype(dtype)), " like the loss, got ", name_of(problem.upstream.dtype));
  const Tensor result = call.empty(shape_of(input), dtype, channels_last).tensor;
  problem.gradient = grid.like_logits(result, dtype);
  if (result.numel() > 0) (problem.logits.resized ? backward_resized : backward)(problem, call);
  return result;
}

const Registration kLoss("cross_entropy", TORCH_BOX(&loss));
const Registration kGradient("cross_entropy_backward", TORCH_BOX(&gradient));

}  // namespace
}  // namespace pyops::cross_entropy
