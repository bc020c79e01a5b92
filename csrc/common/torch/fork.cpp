#include "common/torch/fork.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <torch/csrc/stable/ops.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <string>

namespace pyops {
namespace {

// For a process that loads pyops only after it was forked. Linux flags a process from its fork
// until it runs a new program: see the `flags` field in proc_pid_stat(5).
bool was_forked_before_loading() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string line;
  std::getline(std::ifstream("/proc/self/stat"), line, '\0');
  const size_t end_of_name = line.rfind(')');
  unsigned flags = 0;
  if (end_of_name != std::string::npos) {
    std::sscanf(line.c_str() + end_of_name, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  }
  return flags & kForkedWithoutExec;
}

bool is_forked = was_forked_before_loading();
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { is_forked = true; });

// Sets the calling thread's count alone. Torch has loaded OpenMP, if it uses it.
void set_openmp_threads(int threads) {
  if (void* const function = dlsym(RTLD_DEFAULT, "omp_set_num_threads")) {
    reinterpret_cast<void (*)(int)>(function)(threads);
  }
}

}  // namespace

// The thread that came through a fork is the child's main thread, whose id is the process's.
bool may_have_inherited_threads() { return is_forked && syscall(SYS_gettid) == getpid(); }

WithoutInheritedThreads::WithoutInheritedThreads() {
  if (!may_have_inherited_threads()) return;
  threads_to_restore_ = torch::stable::get_num_threads();
  set_openmp_threads(1);
}

WithoutInheritedThreads::~WithoutInheritedThreads() {
  if (threads_to_restore_ > 0) set_openmp_threads(threads_to_restore_);
}

}  // namespace pyops
