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
  std::optional<double> gamma;
};

Problem describe(Call& call, PixelGrid& grid, const Arguments& arguments) {
  call.require(arguments.smoothing >= 0 && arguments.smoothing <= 1,
               "label_smoothing must be from 0 to 1, got ", arguments.smoothing);
  // Before the shapes, so that a target of probabilities gets the error about its dtype.
  call.dtype(arguments.target, "target", Accept::kLabel);

  Problem problem{};
  problem.reduction =
      call.choice<Reduction>("reduction", arguments.reduction, {"none", "sum", "mean", "mean_all"});
  problem.smoothing = arguments.smoothing;
  problem.gamma = arguments.gamma.value_or(0);
  call.require(problem.gamma >= 0 && is_finite(problem.gamma),
               "gamma must be finite and at least 0, got ", problem.gamma);
  call.require(problem.gamma == 0 || problem.smoothing == 0,
               "label_smoothing must be 0 in a focal loss, got ", problem.smoothing, " with gamma ",
               problem.gamma);
  problem.logits = grid.logits(arguments.input, "input", arguments.align_corners);
  const int classes = problem.logits.classes();
  problem.target =
      grid.labels(arguments.target, WrongValue::kTarget, classes, arguments.ignore_index);
  if (arguments.weight) {
    const View weight = call.view(*arguments.weight, "weight", 1, "[C]");
    call.require(weight.size[0] == classes, "weight must have shape [", classes,
                 "], one for each class, got ", ShapeOf{*arguments.weight});
    const DType dtype = acc_dtype(problem.logits.values.dtype);
    const bool is_usable_in_place = weight.dtype == dtype && weight.stride[0] == 1;
    problem.weight =
        is_usable_in_place ? weight.data : call.copy(*arguments.weight, dtype).data_ptr();
  }
  if (arguments.pixel_weight) {
    problem.pixel_weight = grid.map(*arguments.pixel_weight, "pixel_weight", Accept::kFloatOrMask);
  }
  return problem;
}

int64_t statistics_rows(const Problem& problem) { return problem.gamma == 0 ? 2 : 3; }

Shape loss_shape(const Problem& problem, const PixelGrid& grid) {
  return problem.reduction == Reduction::kNone ? grid.shape() : Shape{};
}

// Returns the loss, the statistics and totals for backward, and the gradient for an upstream
// gradient of 1. The gradient is empty unless `gradient_channels_last` asks for it and the kernel
// can write it during forward. If it is written, the statistics are empty.
std::tuple<Tensor, Tensor, Tensor, Tensor> loss(
    const Tensor& input, const Tensor& target, std::optional<Tensor> weight,
    std::optional<Tensor> pixel_weight, int64_t ignore_index, const std::string& reduction,
    double smoothing, std::optional<bool> align_corners, std::optional<double> gamma,
    std::optional<bool> gradient_channels_last, bool for_backward) {
  Call call(align_corners ? "upsample_cross_entropy" : "cross_entropy", input);
  PixelGrid grid(call, "target", shape_of(target));
  Problem problem = describe(call, grid,
                             {input, target, weight, pixel_weight, ignore_index, reduction,
                              smoothing, align_corners, gamma});

  const bool with_gradient = kForwardWritesGradient && gradient_channels_last && for_backward &&
                             problem.reduction != Reduction::kNone && !problem.logits.resized;
  const bool with_statistics = for_backward && !with_gradient;
  const DType dtype = acc_dtype(problem.logits.values.dtype);
  const auto loss = call.empty(loss_shape(problem, grid), dtype);
  const auto statistics =
      call.empty({statistics_rows(problem), with_statistics ? problem.logits.pixels() : 0}, dtype);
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
                std::optional<bool> align_corners, std::optional<double> gamma) {
  Call call("cross_entropy_backward", input);
  PixelGrid grid(call, "target", shape_of(target));
  Problem problem = describe(call, grid,
                             {input, target, weight, pixel_weight, ignore_index, reduction,
                              smoothing, align_corners, gamma});

  const DType dtype = problem.logits.values.dtype;
  problem.statistics =
      call.saved(statistics, "statistics", {statistics_rows(problem), problem.logits.pixels()},
                 acc_dtype(dtype));
  if (problem.gamma != 0) {
    const Logits& logits = problem.logits;
    problem.pixel_weight = {
        static_cast<char*>(problem.statistics) + 2 * logits.pixels() * statistics.element_size(),
        {logits.values.size[0], 1, logits.height, logits.width},
        {logits.height * logits.width, 0, logits.width, 1},
        acc_dtype(dtype)};
  }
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
