#include "common/torch/call.h"
#include "loss_from_sums/kernels.h"

namespace pyops::loss_from_sums {
namespace {

// Returns the loss for [*, N, C, kSums] sums, and its derivative by them.
std::tuple<Tensor, Tensor> loss(const Tensor& sums, std::optional<Tensor> weight, bool with_dice,
                                double alpha, double beta, double smooth, bool per_image,
                                bool skip_absent, bool include_background, double cross_entropy,
                                bool mean) {
  Call call(with_dice ? "dice_loss" : "binary_cross_entropy", sums);
  const DType dtype = call.dtype(sums, "sums");
  const Shape shape = shape_of(sums);
  call.require(shape.size() >= 3 && shape.back() == class_sums::kSums && dtype == acc_dtype(dtype),
               "sums must be float32 or float64 of shape [*, N, C, 5], got ", name_of(dtype), " ",
               ShapeOf{sums});
  const std::pair<const char*, double> numbers[] = {
      {"alpha", alpha}, {"beta", beta}, {"smooth", smooth}, {"cross_entropy", cross_entropy}};
  for (const auto& [name, value] : numbers) {
    call.require(value >= 0 && is_finite(value), name, " must be finite and at least 0, got ",
                 value);
  }
  const auto contiguous = [&](const Tensor& tensor, DType type) {
    return data_of(tensor.is_contiguous() && type == dtype ? tensor : call.copy(tensor, dtype));
  };

  const auto loss = call.empty(Shape(shape.begin(), shape.end() - 3), dtype);
  const auto derivative = call.empty(shape, dtype);
  Problem problem{.dtype = dtype,
                  .batches = loss.tensor.numel(),
                  .images = shape.end()[-3],
                  .classes = shape.end()[-2],
                  .sums = contiguous(sums, dtype),
                  .weight = nullptr,
                  .with_dice = with_dice,
                  .per_image = per_image || !with_dice,  // Then threads share the images too.
                  .skips_absent = skip_absent,
                  .includes_background = include_background,
                  .alpha = alpha,
                  .beta = beta,
                  .smooth = smooth,
                  .cross_entropy = cross_entropy,
                  .is_mean = mean,
                  .loss = loss.view.data,
                  .derivative = derivative.view.data};
  call.require(include_background || problem.classes > 1,
               "include_background must be True for one channel, which is not the background");
  if (weight) {
    const View view = call.view(*weight, "weight", 1, "[C]");
    call.require(view.size[0] == problem.classes, "weight must have shape [", problem.classes,
                 "], one for each class, got ", ShapeOf{*weight});
    problem.weight = contiguous(*weight, view.dtype);
  }
  compute(problem, call);
  return {loss.tensor, derivative.tensor};
}

const Registration kLoss("loss_from_sums", TORCH_BOX(&loss));

}  // namespace
}  // namespace pyops::loss_from_sums
