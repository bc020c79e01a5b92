// Preloaded in front of torch, this counts the parallel regions that pyops opens, and can delay
// each as a busy machine does.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdint>

extern "C" {

int opened_regions = 0;
int delay_microseconds = 0;

int torch_parallel_for(int64_t begin, int64_t end, int64_t grain, void* function, void* context) {
  static const auto torchs = reinterpret_cast<decltype(&torch_parallel_for)>(
      dlsym(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), "torch_parallel_for"));
  ++opened_regions;
  if (delay_microseconds > 0) usleep(delay_microseconds);
  return torchs(begin, end, grain, function, context);
}
}
