// A stack that can be left and resumed, at a few nanoseconds a switch.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <new>

#ifdef PYOPS_SANITIZED
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#endif

namespace emulator {

class Fiber {
 public:
  // Runs the fiber until it suspends. The first time, and after reset(), it starts at `entry`,
  // which must not return.
  __attribute__((noinline)) void resume(void (*entry)()) {
    if (!stack_) stack_ = allocate_stack();
    leave(&host_fake_stack_, stack_, kStackBytes);
    if (__builtin_setjmp(host_) == 0) {
      if (started_) jump(own_);
      start(entry);
    }
    arrive(host_fake_stack_, nullptr, nullptr);
  }

  // Returns to the caller of resume().
  __attribute__((noinline)) void suspend() {
    leave(&fake_stack_, host_stack_, host_stack_bytes_);
    if (__builtin_setjmp(own_) == 0) jump(host_);
    arrive(fake_stack_, &host_stack_, &host_stack_bytes_);
  }

  // Forgets a suspended call, without unwinding it.
  void reset() {
    started_ = false;
#ifdef PYOPS_SANITIZED
    if (stack_) __asan_unpoison_memory_region(stack_, kStackBytes);
#endif
  }

 private:
  static constexpr size_t kStackBytes = 128 << 10, kGuardBytes = 64 << 10;
  using Registers = void* [5];

  static char* allocate_stack() {
    void* memory = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    mprotect(memory, kGuardBytes, PROT_NONE);
    return static_cast<char*>(memory) + kGuardBytes;
  }

  // swapcontext makes two system calls, so ucontext is used only to get onto the new stack.
  __attribute__((noinline)) void start(void (*entry)()) {
    started_ = true;
    entry_ = entry;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stack_, .ss_flags = 0, .ss_size = kStackBytes};
    context.uc_link = nullptr;
    void (*first)() = [] {
      arrive(nullptr, &host_stack_, &host_stack_bytes_);
      entry_();
    };
    makecontext(&context, first, 0);
    setcontext(&context);
  }

  [[noreturn]] __attribute__((noinline)) static void jump(void** registers) {
    __builtin_longjmp(registers, 1);
  }

  // AddressSanitizer has to be told which stack is in use.
#ifdef PYOPS_SANITIZED
  static constexpr auto leave = __sanitizer_start_switch_fiber;
  static constexpr auto arrive = __sanitizer_finish_switch_fiber;
#else
  static void leave(void**, const void*, size_t) {}
  static void arrive(void*, const void**, size_t*) {}
#endif

  static inline Registers host_;
  static inline const void* host_stack_;
  static inline size_t host_stack_bytes_;
  static inline void* host_fake_stack_;
  static inline void (*entry_)();

  Registers own_;
  char* stack_ = nullptr;
  void* fake_stack_ = nullptr;
  bool started_ = false;
};

}  // namespace emulator
