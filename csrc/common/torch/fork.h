// Fork safety. In a forked child, OpenMP still lists the parent's threads, although they are gone.
// A parallel region would wait for them for ever.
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
