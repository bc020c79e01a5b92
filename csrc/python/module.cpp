// pyops._native: what is not a tensor. It does not link to torch.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <variant>
#include <vector>

#include "python/rle.h"

namespace {

namespace py = pybind11;
namespace rle = pyops::rle;

// The instruction sets that this build has and this processor runs, best first. Each check lists
// the flags that CMakeLists.txt compiles that library with.
std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
  if (avx2) names.push_back("avx2");  // Every processor with AVX2 has F16C.
#endif
#ifdef __aarch64__
  names.push_back("neon");
#else
  names.push_back("baseline");
#endif
  const std::string built = PYOPS_INSTRUCTION_SETS;
  std::erase_if(names, [&](const std::string& name) { return built.find(name) == built.npos; });
  return names;
}

// `found` is what an edge op returned for `count` masks. The result is their RLE dicts, or the
// room for edges that they need if they did not have it.
std::variant<py::list, int64_t> rle_dicts(const py::array_t<int, py::array::c_style>& found,
                                          size_t count, int64_t height, int64_t width,
                                          bool compressed) {
  const std::span all(found.data(), found.size());
  if (count > all.size() / 2) throw py::value_error("rle_dicts: too few spans");
  const auto edges = all.subspan(2 * count);
  int64_t needed = 0;
  for (size_t n = 0; n < count; ++n) needed += unsigned(all[2 * n + 1]);
  if (needed > std::ssize(edges)) return needed;

  py::list masks(count);
  const py::str size_key("size"), counts_key("counts");
  const py::tuple size = py::make_tuple(height, width);
  std::string text;
  for (size_t n = 0; n < count; ++n) {
    const size_t start = unsigned(all[2 * n]), length = unsigned(all[2 * n + 1]);
    if (start + length > edges.size()) throw py::value_error("rle_dicts: a span is out of range");
    py::dict mask;
    mask[size_key] = py::list(size);
    const auto mask_edges = edges.subspan(start, length);
    if (compressed) {
      mask[counts_key] = py::bytes(rle::encode(mask_edges, height * width, text));
    } else {
      py::list runs;
      rle::for_each_run(mask_edges, height * width, [&](int64_t run) { runs.append(run); });
      mask[counts_key] = std::move(runs);
    }
    masks[n] = std::move(mask);
  }
  return masks;
}

// A string, or the list of lengths in which COCO stores crowds.
using Counts = std::variant<std::string, std::vector<int64_t>>;

std::vector<rle::Intervals> read_masks(const std::vector<Counts>& masks, int64_t height,
                                       int64_t width, const std::string& op,
                                       const std::string& name) {
  std::vector<rle::Intervals> result;
  result.reserve(masks.size());
  for (const Counts& counts : masks) {
    rle::Intervals mask(height, width,
                        std::visit([](const auto& runs) { return runs.size(); }, counts));
    const auto add = [&](int64_t run) { return mask.add(run); };
    const bool fits = counts.index() == 0 ? rle::decode(std::get<0>(counts), add)
                                          : std::ranges::all_of(std::get<1>(counts), add);
    if (!fits || !mask.is_whole()) {
      throw py::value_error(op + ": the counts of " + name + "[" + std::to_string(result.size()) +
                            "] must be runs of " + std::to_string(height * width) +
                            " pixels in all, and are not");
    }
    result.push_back(std::move(mask));
  }
  return result;
}

py::array_t<float> rle_iou(const std::vector<Counts>& a, const std::vector<Counts>& b,
                           int64_t height, int64_t width) {
  py::array_t<float> result({a.size(), b.size()});
  float* out = result.mutable_data();
  const py::gil_scoped_release release;
  const auto rows = read_masks(a, height, width, "mask_iou", "a"),
             columns = read_masks(b, height, width, "mask_iou", "b");
  for (const rle::Intervals& row : rows) {
    for (const rle::Intervals& column : columns) *out++ = row.iou(column);
  }
  return result;
}

// The table that csrc/decode_rle takes: where each mask's edges start, and then the edges.
py::array_t<int> rle_edges(const std::vector<Counts>& counts, int64_t height, int64_t width) {
  const auto masks = read_masks(counts, height, width, "decode_rle", "rles");
  size_t edges = 0;
  for (const rle::Intervals& mask : masks) edges += 2 * mask.set_runs().size();
  constexpr size_t kMaxValues = 1 << 30;
  if (masks.size() + 1 + edges > kMaxValues) {
    throw py::value_error("decode_rle: the masks must have at most " + std::to_string(kMaxValues) +
                          " runs in all, got " + std::to_string(edges + masks.size() + 1));
  }
  py::array_t<int> table(masks.size() + 1 + edges);
  int* start = table.mutable_data();
  int* const first_edge = start + masks.size() + 1;
  int* edge = first_edge;
  *start++ = 0;
  for (const rle::Intervals& mask : masks) {
    for (const auto& [begin, end] : mask.set_runs()) {
      *edge++ = int(begin);
      *edge++ = int(end);
    }
    *start++ = int(edge - first_edge);
  }
  return table;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("instruction_sets", instruction_sets);
  module.def("rle_dicts", rle_dicts);
  module.def("rle_edges", rle_edges);
  module.def("rle_iou", rle_iou);
  module.attr("compiler") = PYOPS_COMPILER;
  module.attr("cuda_version") = PYOPS_CUDA_VERSION;
  module.attr("cuda_architectures") = PYOPS_CUDA_ARCHITECTURES;
}
