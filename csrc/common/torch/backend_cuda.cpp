#include <dlfcn.h>

#include "common/torch/backend.h"

namespace pyops::backend {

const char* const kNamespace = "pyops";
const char* const kDispatchKey = "CUDA";

// The function is looked up in the running torch, not linked, so that this library can be built
// beside a torch that has no CUDA.
void* current_stream(int device) {
  using GetStream = int32_t (*)(int32_t, void**);
  static const GetStream get_stream = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<GetStream>(
        dlsym(library ? library : RTLD_DEFAULT, "aoti_torch_get_current_cuda_stream"));
  }();
  void* stream = nullptr;
  if (!get_stream || get_stream(device, &stream) != 0) {
    throw std::runtime_error("pyops: could not get torch's current CUDA stream");
  }
  return stream;
}

void prepare(void*, int64_t) {}

}  // namespace pyops::backend
