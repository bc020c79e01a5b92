// pyops._native: what is not a tensor. It does not link to torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

namespace {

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
  names.push_back("baseline");
  return names;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.def("instruction_sets", instruction_sets);
  module.attr("compiler") = PYOPS_COMPILER;
  module.attr("cuda_version") = PYOPS_CUDA_VERSION;
  module.attr("cuda_architectures") = PYOPS_CUDA_ARCHITECTURES;
}
