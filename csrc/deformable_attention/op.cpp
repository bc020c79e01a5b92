#include <torch/csrc/stable/ops.h>

#include "common/torch/backend.h"
#include "common/torch/call.h"
#include "deformable_attention/math.h"

namespace pyops::deformable_attention {
namespace {

constexpr const char* kOp = "deformable_attention";
constexpr int64_t kMaxChannels = 1 << 24;

// The levels' shapes are either a tensor, with or without `starts`, or `sides`: each height and
// width in turn. Without `points_per_level`, locations and weights have an axis for the levels.
struct Arguments {
  const Tensor &value, &locations, &weights;
  const std::optional<Tensor>&shapes, &starts;
  const Shape& sides;
  const std::optional<Shape>& points_per_level;
};

// Checks the arguments, and puts them in the form that the kernels take.
class CheckedProblem {
 public:
  CheckedProblem(Call& call, const Arguments& arguments) : call_(call) {
    describe_value(arguments.value);
    describe_points(arguments);
    describe_shapes(arguments);
    problem.levels = levels_.data();
    problem.level_count = int(levels_.size());
  }

  Shape output_shape() const {
    return {problem.images(), problem.queries(), int64_t(problem.heads()) * problem.channels()};
  }

  // If not, the result and the gradients are zero.
  bool has_samples() const {
    return problem.images() && problem.queries() && problem.heads() && problem.channels() &&
           problem.cells() && problem.points();
  }

  // A tensor as a contiguous [N, Q, heads, last] of type `dtype`.
  View by_head(const Tensor& tensor, DType given_dtype, DType dtype, int64_t last) {
    const bool usable = given_dtype == dtype && tensor.is_contiguous();
    const int64_t queries = tensor.size(1), heads = problem.heads();
    return {usable ? data_of(tensor) : data_of(call_.copy(tensor, dtype)),
            {problem.images(), queries, heads, last},
            {queries * heads * last, heads * last, last, 1},
            dtype};
  }

  Problem problem{};

 private:
  void describe_value(const Tensor& value) {
    constexpr const char* kAxes = "[N, S, heads, D]";
    View view = call_.view(value, "value", 4, kAxes);
    call_.require(view.size[1] <= kMaxPixels && std::max(view.size[2], view.size[3]) <= kMaxItems &&
                      view.size[2] * view.size[3] <= kMaxItems,
                  "value must have S and heads * D of at most ", kMaxItems, ", got shape ",
                  ShapeOf{value});
    call_.require(view.size[3] <= kMaxChannels, "value must have D of at most ", kMaxChannels,
                  ", got shape ", ShapeOf{value});
    const bool kernel_transposes = !backend::kAsynchronous && view.stride[1] == 1;
    if (!has_adjacent_channels(view) && !kernel_transposes) {
      view = call_.view(call_.copy(value, view.dtype), "value", 4, kAxes);
    }
    problem.value = view;
  }

  void describe_points(const Arguments& arguments) {
    const Tensor &locations = arguments.locations, &weights = arguments.weights;
    const auto& counts = arguments.points_per_level;
    Shape shape = shape_of(locations);
    call_.require(shape.size() == (counts ? 5 : 6) && shape[0] == problem.images() &&
                      shape[2] == problem.heads() && shape.back() == 2,
                  "sampling_locations must have shape [", problem.images(), ", Q, ",
                  problem.heads(),
                  counts ? ", points, 2] with points_per_level" : ", levels, points, 2]", ", got ",
                  ShapeOf{locations});
    shape.pop_back();
    call_.require(weights.sizes().equals(shape), "attention_weights must have shape ",
                  ShapeOf{shape}, ", got ", ShapeOf{weights});
    const int64_t level_count = counts ? int64_t(counts->size()) : shape[3];
    call_.require(level_count == count_shapes(arguments),
                  counts ? "points_per_level" : "sampling_locations", " must have the ",
                  count_shapes(arguments), " levels of spatial_shapes, got ", level_count);
    const double points = counts ? double(shape[3]) : double(shape[3]) * double(shape[4]);
    call_.require(std::max<double>(shape[1], 1) * points <= kMaxItems && level_count <= kMaxLevels,
                  "sampling_locations must have at most ", kMaxLevels, " levels, and ", kMaxItems,
                  " points for all the queries of a head, got shape ", ShapeOf{locations});
    divide_points(counts ? *counts : Shape(level_count, shape[4]), int(points));

    problem.locations = point_view(locations, "sampling_locations", 2 * int64_t(points));
    problem.weights = point_view(weights, "attention_weights", int64_t(points));
  }

  int64_t count_shapes(const Arguments& arguments) const {
    if (!arguments.shapes) {
      call_.require(arguments.sides.size() % 2 == 0,
                    "spatial_shapes must have a height and a width for each level, got ",
                    ShapeOf{arguments.sides});
      return arguments.sides.size() / 2;
    }
    const Tensor& shapes = *arguments.shapes;
    call_.require(shapes.dim() == 2 && shapes.size(1) == 2,
                  "spatial_shapes must have shape [levels, 2], got ", ShapeOf{shapes});
    return shapes.size(0);
  }

  void divide_points(const Shape& counts, int points) {
    int taken = 0;
    for (const int64_t count : counts) {
      if (count < 0 || count > points - taken) break;
      levels_.push_back({0, 0, 0, {taken, taken + int(count)}});
      taken += int(count);
    }
    call_.require(levels_.size() == counts.size() && taken == points,
                  "points_per_level must be counts that add up to the ", points,
                  " points of sampling_locations, got ", ShapeOf{counts});
  }

  View point_view(const Tensor& tensor, const char* name, int64_t last) {
    const DType dtype = call_.dtype(tensor, name), value_dtype = problem.value.dtype;
    return by_head(tensor, dtype, dtype == value_dtype ? dtype : acc_dtype(value_dtype), last);
  }

  void describe_shapes(const Arguments& arguments) {
    const int64_t count = levels_.size();
    if (!arguments.shapes) {
      call_.require(!arguments.starts, "level_start_index needs spatial_shapes as a tensor");
      void* sides = const_cast<int64_t*>(arguments.sides.data());
      return measure_on_host({sides, {count, 2, 1, 1}, {2, 1}, DType::Int64}, {});
    }
    // Shapes on the CPU go with a value on any device.
    const Tensor& tensor = *arguments.shapes;
    const Call owner(kOp, tensor.is_cpu() ? tensor : arguments.value);
    const View shapes = owner.view(tensor, "spatial_shapes", 2, "[levels, 2]", Accept::kInteger);
    View starts{};
    if (arguments.starts) {
      starts = owner.view(*arguments.starts, "level_start_index", 1, "[levels]", Accept::kInteger);
      call_.require(starts.size[0] == count, "level_start_index must have shape [", count,
                    "], got ", ShapeOf{*arguments.starts});
    }
    if (!backend::kAsynchronous || tensor.is_cpu() != arguments.value.is_cpu() || count == 0) {
      return measure_on_host(shapes, starts);
    }
    problem.shapes = shapes;
    problem.starts = starts;
  }

  void measure_on_host(const View& shapes, const View& starts) {
    measure_levels(
        shapes, starts, problem.cells(),
        [&](int level, int height, int width, int start) {
          levels_[level] = {height, width, start, levels_[level].points};
        },
        [&](const WrongValue& wrong) { call_.require(false, describe(wrong)); });
  }

  Call& call_;
  std::vector<Level> levels_;
};

Tensor attend(const Tensor& value, const Tensor& locations, const Tensor& weights,
              const std::optional<Tensor>& shapes, const std::optional<Tensor>& starts,
              const Shape& sides, const std::optional<Shape>& points_per_level) {
  Call call(kOp, value);
  CheckedProblem checked(call,
                         {value, locations, weights, shapes, starts, sides, points_per_level});
  Problem& problem = checked.problem;
  const DType dtype = problem.value.dtype;
  Tensor output = call.empty(checked.output_shape(), dtype).tensor;
  if (!checked.has_samples()) return torch::stable::zero_(output);
  problem.output = checked.by_head(output, dtype, dtype, problem.channels());
  call.run_checked(forward, problem);
  return output;
}

// The gradient of one argument, which kernels write in the type that they read the argument in.
class Gradient {
 public:
  Gradient(const Call& call, const Tensor& argument, const View& as_read, bool wanted)
      : dtype_(call.dtype(argument, "each argument")),
        written_(call.empty(wanted ? shape_of(argument) : Shape{0}, as_read.dtype)),
        wanted_(wanted) {}

  void* data() const { return wanted_ ? written_.view.data : nullptr; }

  Tensor finish(const Call& call, bool was_written) {
    if (!was_written) torch::stable::zero_(written_.tensor);
    if (written_.view.dtype == dtype_) return written_.tensor;
    Tensor converted = call.empty(shape_of(written_.tensor), dtype_).tensor;
    return torch::stable::copy_(converted, written_.tensor);
  }

 private:
  DType dtype_;
  Call::Output written_;
  bool wanted_;
};

// A gradient that is not wanted comes back with no elements.
std::tuple<Tensor, Tensor, Tensor> gradients(const Tensor& grad, const Tensor& value,
                                             const Tensor& locations, const Tensor& weights,
                                             const std::optional<Tensor>& shapes,
                                             const std::optional<Tensor>& starts,
                                             const Shape& sides,
                                             const std::optional<Shape>& points_per_level,
                                             bool for_value, bool for_locations, bool for_weights) {
  Call call("deformable_attention_backward", grad);
  CheckedProblem checked(call,
                         {value, locations, weights, shapes, starts, sides, points_per_level});
  Problem& problem = checked.problem;
  const Shape output_shape = checked.output_shape();
  call.require(grad.sizes().equals(output_shape), "grad must have shape ", ShapeOf{output_shape},
               ", got ", ShapeOf{grad});
  problem.output =
      checked.by_head(grad, call.dtype(grad, "grad"), problem.value.dtype, problem.channels());

  Gradient value_grad(call, value, problem.value, for_value);
  Gradient locations_grad(call, locations, problem.locations, for_locations);
  Gradient weights_grad(call, weights, problem.weights, for_weights);
  problem.value_grad = value_grad.data();
  problem.locations_grad = locations_grad.data();
  problem.weights_grad = weights_grad.data();
  const bool runs = checked.has_samples() && (for_value || for_locations || for_weights);
  if (runs) backward(problem, call);
  return {value_grad.finish(call, runs), locations_grad.finish(call, runs),
          weights_grad.finish(call, runs)};
}

const Registration kAttend(kOp, TORCH_BOX(&attend));
const Registration kGradients("deformable_attention_backward", TORCH_BOX(&gradients));

}  // namespace
}  // namespace pyops::deformable_attention
