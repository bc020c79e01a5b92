#include "common/torch/call.h"
#include "heatmaps/kernels.h"

namespace pyops::heatmaps {
namespace {

View view_maps(const Call& call, const Tensor& tensor, const char* name) {
  const View maps = call.view(tensor, name, 4, "[N, K, H, W]");
  call.require_plane(name, maps.size[2], maps.size[3], 1);
  return maps;
}

// Allocates an output of shape [N, K], or [N, K, values].
Call::Output per_map_output(const Call& call, const View& maps,
                            std::optional<int64_t> values = {}) {
  Shape shape{maps.size[0], maps.size[1]};
  if (values) shape.push_back(*values);
  return call.empty(shape, acc_dtype(maps.dtype));
}

std::tuple<Tensor, Tensor> decode_heatmaps(const Tensor& heatmaps, const std::string& refine,
                                           int64_t blur_kernel, std::optional<double> blur_sigma) {
  Call call("decode_heatmaps", heatmaps);
  const View maps = view_maps(call, heatmaps, "heatmaps");
  const auto method = call.choice<Refine>(
      "refine", refine, {"none", "gaussian", "quarter", "dark", "udp", "vitpose"});
  call.require(blur_kernel % 2 == 1 && blur_kernel / 2 <= kMaxBlurRadius,
               "blur_kernel must be odd, from 1 to ", 2 * kMaxBlurRadius + 1, ", got ",
               blur_kernel);
  if (blur_sigma) call.require_positive("blur_sigma", *blur_sigma);
  const auto xy = per_map_output(call, maps, 2), scores = per_map_output(call, maps);
  decode(
      {maps, method, int(blur_kernel / 2), blur_sigma.value_or(0), xy.view.data, scores.view.data},
      call);
  return {xy.tensor, scores.tensor};
}

SoftArgmax describe_soft_argmax(const Call& call, const Tensor& heatmaps, double temperature) {
  SoftArgmax problem{};
  problem.maps = view_maps(call, heatmaps, "heatmaps");
  call.require(temperature >= 1e-30 && temperature <= 1e30,
               "temperature must be from 1e-30 to 1e30, got ", temperature);
  problem.temperature = temperature;
  return problem;
}

std::tuple<Tensor, Tensor> expectation(const Tensor& heatmaps, double temperature) {
  Call call("soft_argmax", heatmaps);
  SoftArgmax problem = describe_soft_argmax(call, heatmaps, temperature);
  const auto xy = per_map_output(call, problem.maps, 2),
             moments = per_map_output(call, problem.maps, 4);
  problem.xy = xy.view.data;
  problem.moments = moments.view.data;
  soft_argmax(problem, call);
  return {xy.tensor, moments.tensor};
}

Tensor expectation_gradient(const Tensor& grad, const Tensor& moments, bool channels_last,
                            const Tensor& heatmaps, double temperature) {
  Call call("soft_argmax_backward", heatmaps);
  SoftArgmax problem = describe_soft_argmax(call, heatmaps, temperature);
  const View& maps = problem.maps;
  problem.moments =
      call.saved(moments, "moments", {maps.size[0], maps.size[1], 4}, acc_dtype(maps.dtype));
  problem.upstream = call.view(grad, "grad", 3, "[N, K, 2]");
  const Shape shape{maps.size[0], maps.size[1], 2};
  call.require(shape_of(grad) == shape, "grad must have shape ", ShapeOf{shape}, ", got ",
               ShapeOf{grad});
  const auto result = call.empty(shape_of(heatmaps), maps.dtype, channels_last);
  problem.gradient = result.view;
  soft_argmax_backward(problem, call);
  return result.tensor;
}

std::tuple<Tensor, Tensor> heatmaps_to_keypoints(const Tensor& heatmaps, const Tensor& rois) {
  Call call("heatmaps_to_keypoints", heatmaps);
  const View maps = view_maps(call, heatmaps, "maps"), boxes = call.view(rois, "rois", 2, "[N, 4]");
  call.require(boxes.size[0] == maps.size[0] && boxes.size[1] == 4, "rois must have shape [",
               maps.size[0], ", 4], one for each row of maps, got ", ShapeOf{rois});
  const auto points = per_map_output(call, maps, 3), scores = per_map_output(call, maps);
  call.run_checked(keypoints, {maps, boxes, points.view.data, scores.view.data});
  return {points.tensor, scores.tensor};
}

std::tuple<Tensor, Tensor, Tensor> heatmap_peaks(const Tensor& heatmaps, int64_t k) {
  Call call("heatmap_peaks", heatmaps);
  const View maps = view_maps(call, heatmaps, "heatmaps");
  call.require(maps.size[1] <= kMaxPixels / count_pixels(maps), "heatmaps must have at most ",
               kMaxPixels, " values for each image, got ", ShapeOf{heatmaps});
  call.require(k >= 0 && k <= kMaxPeaks, "k must be from 0 to ", kMaxPeaks, ", got ", k);
  const auto xy = call.empty({maps.size[0], k, 2}, acc_dtype(maps.dtype));
  const auto scores = call.empty({maps.size[0], k}, acc_dtype(maps.dtype));
  const auto classes = call.empty({maps.size[0], k}, DType::Int64);
  if (k > 0)
    peaks({maps, int(k), xy.view.data, scores.view.data, classes.view.at<int64_t>()}, call);
  return {xy.tensor, scores.tensor, classes.tensor};
}

const Registration kDecode("decode_heatmaps", TORCH_BOX(&decode_heatmaps));
const Registration kSoftArgmax("soft_argmax", TORCH_BOX(&expectation));
const Registration kSoftArgmaxGradient("soft_argmax_backward", TORCH_BOX(&expectation_gradient));
const Registration kKeypoints("heatmaps_to_keypoints", TORCH_BOX(&heatmaps_to_keypoints));
const Registration kPeaks("heatmap_peaks", TORCH_BOX(&heatmap_peaks));

}  // namespace
}  // namespace pyops::heatmaps
