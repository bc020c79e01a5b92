// Life in a forked process. OpenMP remembers the parent's threads there, although they are gone,
// and a parallel region waits for them for ever.
#pragma once

namespace pyops {

// Whether OpenMP may hold such threads for the calling thread. It keeps a pool for each thread that
// opens regions, so only the thread that came through the fork is affected.
bool may_have_inherited_threads();

// While it lives, torch's own ops run on the calling thread alone if they could otherwise hang.
class WithoutInheritedThreads {
 public:
  WithoutInheritedThreads();
  ~WithoutInheritedThreads();
  WithoutInheritedThreads(const WithoutInheritedThreads&) = delete;
  WithoutInheritedThreads& operator=(const WithoutInheritedThreads&) = delete;

 private:
  int threads_to_restore_ = 0;
};

}  // namespace pyops
