#include "class_sums/kernels.h"
#include "common/torch/pixels.h"

namespace pyops::class_sums {
namespace {

// The arguments that forward and backward share.
struct Arguments {
  const Tensor &input, &target;
  const std::optional<Tensor>&pos_weight, &pixel_weight;
  const std::string& activation;
  std::optional<int64_t> ignore_index;
  bool align_corners;
  const std::string& overlap;
  bool with_loss;
  double gamma;
  std::optional<double> alpha;
  bool focal_from_loss, summed;

  const char* op() const { return overlap == "none" ? "binary_cross_entropy" : "dice_loss"; }
};

// [N, *spatial], from a target with or without a channel axis.
Shape pixel_shape(const Arguments& arguments) {
  Shape shape = shape_of(arguments.target);
  if (shape.size() >= 2 && arguments.target.dim() == arguments.input.dim()) {
    shape.erase(shape.begin() + 1);
  }
  return shape;
}

// Checks the arguments, and views the tensors as the kernels want them.
class Description {
 public:
  Description(Call& call, const Arguments& arguments)
      : call_(call), grid_(call, "target", pixel_shape(arguments)) {
    read_options(arguments);
    problem.logits =
        grid_.logits(arguments.input, "input", arguments.align_corners, problem.softmax ? 2 : 1);
    const int classes = problem.logits.classes();
    problem.logits.values = by_image(problem.logits.values);
    if (!problem.logits.resized) problem.logits.width = problem.logits.values.size[3];
    dtype = problem.logits.values.dtype;

    problem.target = map(arguments.target, "target", Accept::kAny);
    problem.has_indices = problem.target.size[1] < classes;
    call.require(problem.has_indices || !problem.softmax,
                 "with a softmax, target must be class indices of shape ", ShapeOf{grid_.shape()},
                 ", got ", ShapeOf{arguments.target},
                 ". For one-hot labels, pass target.argmax(1)");
    if (arguments.pixel_weight) {
      problem.pixel_weight = map(*arguments.pixel_weight, "pixel_weight", Accept::kFloatOrMask);
    }
    if (arguments.pos_weight) {
      const View weight = call.view(*arguments.pos_weight, "pos_weight", 1, "[C]");
      call.require(weight.size[0] == classes, "pos_weight must have shape [", classes,
                   "], one for each channel, got ", ShapeOf{*arguments.pos_weight});
      problem.pos_weight = weight.dtype == acc_dtype(dtype) && arguments.pos_weight->is_contiguous()
                               ? weight
                               : call.view(call.copy(*arguments.pos_weight, acc_dtype(dtype)),
                                           "pos_weight", 1, "[C]");
    }

    result_shape = arguments.summed ? Shape{grid_.shape()[0], kSums} : grid_.shape();
    result_shape.insert(result_shape.begin() + 1, classes);
  }

  // A tensor with the logits' batch and channel axes.
  View like_logits(const Tensor& tensor, DType type) {
    return by_image(grid_.like_logits(tensor, type));
  }

  Problem problem{};
  DType dtype;  // Of the logits.
  Shape result_shape;

 private:
  void read_options(const Arguments& arguments) {
    problem.softmax = call_.choice<int>("activation", arguments.activation, {"sigmoid", "softmax"});
    problem.overlap = call_.choice<Overlap>("overlap", arguments.overlap,
                                            {"none", "product", "minimum", "squared"});
    call_.require(arguments.gamma >= 0 && is_finite(arguments.gamma),
                  "gamma must be finite and at least 0, got ", arguments.gamma);
    const double alpha = arguments.alpha.value_or(0);
    call_.require(alpha >= 0 && alpha <= 1, "alpha must be None or from 0 to 1, got ", alpha);
    const bool has_overlap = problem.overlap != Overlap::kNone;
    call_.require(!problem.softmax || (has_overlap && !arguments.alpha && !arguments.pos_weight),
                  "a softmax must have an overlap, and neither alpha nor pos_weight");
    call_.require(!has_overlap || (arguments.summed && !arguments.pixel_weight),
                  "an overlap must be summed, and have no pixel_weight");
    problem.with_loss = arguments.with_loss || !has_overlap;
    problem.gamma = arguments.gamma, problem.focal_from_loss = arguments.focal_from_loss;
    problem.positive_share = arguments.alpha ? alpha : 1, problem.negative_share = 1 - alpha;
    problem.ignore_index = arguments.ignore_index ? double(*arguments.ignore_index) : kNaN<double>;
  }

  // PixelGrid makes one image of a batch of single pixels, but each image has its own sums.
  View by_image(View view) const {
    const Shape& shape = grid_.shape();
    const bool has_one_pixel =
        std::all_of(shape.begin() + 1, shape.end(), [](int64_t size) { return size == 1; });
    if (has_one_pixel && !problem.logits.resized) {
      std::swap(view.size[0], view.size[3]);
      std::swap(view.stride[0], view.stride[3]);
    }
    return view;
  }

  // A tensor with a value for each pixel, or for each channel of each pixel. The kernels read the
  // usual dtypes, and any other is converted.
  View map(Tensor tensor, const char* name, Accept accept) {
    DType type = call_.dtype(tensor, name, accept);
    Shape shape = shape_of(tensor);
    const bool has_channels = shape.size() == grid_.shape().size() + 1;
    const int64_t channels = has_channels ? shape[1] : 1;
    if (has_channels) shape.erase(shape.begin() + 1);
    call_.require(shape == grid_.shape() && (channels == 1 || channels == problem.logits.classes()),
                  name, " must have shape ", ShapeOf{grid_.shape()}, ", or that with 1 or ",
                  problem.logits.classes(), " channels in dimension 1, got ", ShapeOf{tensor});
    if (type != dtype && type != acc_dtype(dtype) && type != DType::Int64 && type != DType::UInt8 &&
        type != DType::Bool) {
      type = acc_dtype(dtype);
      tensor = call_.copy(tensor, type);
    }
    View view =
        has_channels ? like_logits(tensor, type) : by_image(grid_.map(tensor, name, accept));
    if (channels == 1) view.stride[1] = 0;
    return view;
  }

  Call& call_;
  PixelGrid grid_;
};

void clear(const Tensor& tensor, Call& call) {
  class_sums::clear(data_of(tensor), tensor.numel() * tensor.element_size(), call);
}

// Returns the [N, C, kSums] sums, or unless they are `summed` the loss of each logit.
Tensor sums(const Tensor& input, const Tensor& target, std::optional<Tensor> pos_weight,
            std::optional<Tensor> pixel_weight, const std::string& activation,
            std::optional<int64_t> ignore_index, bool align_corners, const std::string& overlap,
            bool with_loss, double gamma, std::optional<double> alpha, bool focal_from_loss,
            bool summed) {
  const Arguments arguments{input,        target,          pos_weight, pixel_weight, activation,
                            ignore_index, align_corners,   overlap,    with_loss,    gamma,
                            alpha,        focal_from_loss, summed};
  Call call(arguments.op(), input);
  Description description(call, arguments);
  Problem& problem = description.problem;
  const auto result = call.empty(description.result_shape, acc_dtype(description.dtype));
  if (problem.logits.pixels() == 0) {
    clear(result.tensor, call);
    return result.tensor;
  }
  if (summed) {
    problem.sums = result.view;
  } else {
    problem.losses = description.like_logits(result.tensor, result.view.dtype);
  }
  call.run_checked(forward, problem);
  return result.tensor;
}

Tensor gradient(const Tensor& grad, bool channels_last, const Tensor& input, const Tensor& target,
                std::optional<Tensor> pos_weight, std::optional<Tensor> pixel_weight,
                const std::string& activation, std::optional<int64_t> ignore_index,
                bool align_corners, const std::string& overlap, bool with_loss, double gamma,
                std::optional<double> alpha, bool focal_from_loss, bool summed) {
  Call call("class_sums_backward", input);
  Description description(
      call, {input, target, pos_weight, pixel_weight, activation, ignore_index, align_corners,
             overlap, with_loss, gamma, alpha, focal_from_loss, summed});
  Problem& problem = description.problem;
  const DType sum_dtype = acc_dtype(description.dtype);
  call.require(
      call.dtype(grad, "grad") == sum_dtype && grad.sizes().equals(description.result_shape),
      "grad must be ", name_of(sum_dtype), " of shape ", ShapeOf{description.result_shape},
      ", got ", ShapeOf{grad});
  const Tensor result = call.empty(shape_of(input), description.dtype, channels_last).tensor;
  if (problem.logits.pixels() == 0) {
    clear(result, call);
    return result;
  }
  if (summed) {
    problem.sums =
        call.view(grad.is_contiguous() ? grad : call.copy(grad, sum_dtype), "grad", 3, "[N, C, 5]");
  } else {
    problem.losses = description.like_logits(grad, sum_dtype);
  }
  problem.gradient = description.like_logits(result, description.dtype);
  (problem.logits.resized ? backward_resized : backward)(problem, call);
  return result;
}

const Registration kForward("class_sums", TORCH_BOX(&sums));
const Registration kBackward("class_sums_backward", TORCH_BOX(&gradient));

}  // namespace
}  // namespace pyops::class_sums
