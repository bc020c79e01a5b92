#include "common/torch/call.h"
#include "roi_align/kernels.h"

namespace pyops::roi_align {
namespace {

// Checks the arguments, and fills in everything but the views of the maps and the pooled tensor.
Problem describe(const Call& call, int64_t levels, const Tensor& boxes,
                 const std::optional<Tensor>& box_levels, const std::vector<double>& scales,
                 int64_t sampling_ratio, bool aligned, double canonical_scale,
                 double canonical_level) {
  call.require(levels <= kMaxLevels, "features must have at most ", kMaxLevels, " levels, got ",
               levels);
  call.require(std::ssize(scales) == levels, "spatial_scales must have one scale for each of the ",
               levels, " levels, got ", scales.size());
  call.require(sampling_ratio <= kMaxSamplingRatio, "sampling_ratio must be at most ",
               kMaxSamplingRatio, ", got ", sampling_ratio);
  call.require_positive("canonical_scale", canonical_scale);
  call.require(is_finite(canonical_level), "canonical_level must be finite, got ", canonical_level);

  Problem problem{};
  problem.levels = levels;
  problem.sampling_ratio = std::max<int64_t>(sampling_ratio, 0);
  problem.aligned = aligned;
  problem.canonical_scale = canonical_scale;
  problem.canonical_level = canonical_level;

  problem.boxes = call.boxes(boxes, "boxes", 5);
  const int64_t count = problem.boxes.size[0];
  if (box_levels) {
    problem.box_levels = call.view(*box_levels, "levels", 1, "[K]", Accept::kInteger);
    call.require(problem.box_levels.size[0] == count, "levels must have shape [", count,
                 "], one per box, got ", ShapeOf{*box_levels});
  }

  for (int i = 0; i < levels; ++i) {
    call.require_positive("spatial_scale", scales[i]);
    if (i > 0 && !box_levels) {
      call.require(scales[i] <= scales[i - 1], "spatial_scales must be finest first, got ",
                   scales[i - 1], " before ", scales[i]);
    }
    problem.level[i].scale = scales[i];
    problem.level[i].octave = std::lround(-std::log2(scales[i]));
  }
  return problem;
}

void require_map_shape(const Call& call, const char* name, const int64_t* size) {
  call.require(std::min(size[0], size[1]) >= 0 && std::max(size[0], size[1]) <= kMaxItems, name,
               " must have from 0 to ", kMaxItems, " images and channels, got ", size[0], " and ",
               size[1]);
  call.require_sides(name, size[2], size[3], 0);
}

Tensor pool(Call& call, Problem& problem, const Tensor* maps, const char* name, int64_t bins_y,
            int64_t bins_x, bool channels_last) {
  const View& first = problem.level[0].map;
  for (int i = 0; i < problem.levels; ++i) {
    const View& map = problem.level[i].map =
        call.view(maps[i], name, 4, "[N, C, H, W]", Accept::kFloatOrMask);
    require_map_shape(call, name, map.size);
    call.require(map.size[0] == first.size[0] && map.size[1] == first.size[1], name,
                 " must agree in batch size and channels, got ", ShapeOf{maps[0]}, " and ",
                 ShapeOf{maps[i]});
    call.require(map.dtype == first.dtype, name, " must share one dtype, got ",
                 name_of(first.dtype), " and ", name_of(map.dtype));
  }
  call.require_sides("output_size", bins_y, bins_x, 1);
  call.require(bins_y * bins_x <= kMaxItems, "output_size must have at most ", kMaxItems,
               " bins, got ", bins_y, " x ", bins_x);

  const bool is_mask = first.dtype == DType::UInt8 || first.dtype == DType::Bool;
  const auto pooled = call.empty({problem.boxes.size[0], first.size[1], bins_y, bins_x},
                                 is_mask ? DType::Float32 : first.dtype, channels_last);
  problem.pooled = pooled.view;
  call.run_checked(forward, problem);
  return pooled.tensor;
}

Tensor single_scale(const Tensor& input, const Tensor& boxes, int64_t bins_y, int64_t bins_x,
                    double scale, int64_t sampling_ratio, bool aligned, bool channels_last) {
  Call call("roi_align", input);
  Problem problem = describe(call, 1, boxes, std::nullopt, {scale}, sampling_ratio, aligned, 1, 0);
  return pool(call, problem, &input, "input", bins_y, bins_x, channels_last);
}

Tensor multiscale(const std::vector<Tensor>& features, const Tensor& boxes,
                  const std::optional<Tensor>& levels, int64_t bins_y, int64_t bins_x,
                  const std::vector<double>& scales, int64_t sampling_ratio, bool aligned,
                  double canonical_scale, double canonical_level, bool channels_last) {
  Call call("multiscale_roi_align", features.empty() ? boxes : features[0]);
  call.require(!features.empty(), "features must have at least one level, got none");
  Problem problem = describe(call, features.size(), boxes, levels, scales, sampling_ratio, aligned,
                             canonical_scale, canonical_level);
  return pool(call, problem, features.data(), "features", bins_y, bins_x, channels_last);
}

// `sides` holds each level's height and width; `channels_last`, each level's layout.
std::vector<Tensor> gradients(const Tensor& grad, const Tensor& boxes,
                              const std::optional<Tensor>& levels, int64_t images,
                              const std::vector<int64_t>& sides,
                              const std::vector<bool>& channels_last,
                              const std::vector<double>& scales, int64_t sampling_ratio,
                              bool aligned, double canonical_scale, double canonical_level) {
  Call call("roi_align_backward", grad);
  const size_t count = channels_last.size();
  call.require(count > 0 && sides.size() == 2 * count,
               "sides must hold a height and width for each of one or more levels, got ",
               sides.size(), " numbers for ", count, " levels");
  Problem problem = describe(call, count, boxes, levels, scales, sampling_ratio, aligned,
                             canonical_scale, canonical_level);
  const View& pooled = problem.pooled = call.view(grad, "grad", 4, "[K, C, height, width]");
  call.require(pooled.size[0] == problem.boxes.size[0], "grad must have a row for each of the ",
               problem.boxes.size[0], " boxes, got ", ShapeOf{grad});
  call.require_sides("grad", pooled.size[2], pooled.size[3], 1);
  call.require(pooled.size[2] * pooled.size[3] <= kMaxItems, "grad must have at most ", kMaxItems,
               " bins, got ", ShapeOf{grad});

  std::vector<Tensor> outputs;
  for (size_t i = 0; i < count; ++i) {
    const Shape shape{images, pooled.size[1], sides[2 * i], sides[2 * i + 1]};
    require_map_shape(call, "features", shape.data());
    const auto map = call.empty(shape, pooled.dtype, channels_last[i]);
    problem.level[i].map = map.view;
    outputs.push_back(map.tensor);
  }
  if (images > 0 && problem.channels() > 0) backward(problem, call);
  return outputs;
}

const Registration kSingleScale("roi_align", TORCH_BOX(&single_scale));
const Registration kMultiscale("multiscale_roi_align", TORCH_BOX(&multiscale));
const Registration kGradients("roi_align_backward", TORCH_BOX(&gradients));

}  // namespace
}  // namespace pyops::roi_align
