#include "scheduler.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "fiber.h"

namespace emulator {
namespace {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 48 * 1024;  // Without opting in, which no kernel does.

struct Thread {
  Fiber fiber;
  // What it brought to the warp meeting that it waits at, and what it takes away.
  Exchange exchange;
  unsigned mask;
  int source;
  uint64_t value, result;
};

struct Block {
  int finished = 0;
  int at_barrier = 0, barrier_line = 0;
  bool vote = false;
  unsigned waiting_lanes[kMaxThreads / kWarp] = {};
};

std::mutex device;  // One grid runs at a time.
thread_local const char* failure = nullptr;
std::minstd_rand order(0);

Thread threads[kMaxThreads];
Block block;
const std::function<void()>* running_kernel;
char* shared;
// Taken from the back, so a warp that has just met runs on, far ahead of the others.
std::vector<int> ready;

void shuffle_last(int count) { std::shuffle(ready.end() - count, ready.end(), order); }

void wake_all() {
  ready.resize(blockDim.x);
  std::iota(ready.begin(), ready.end(), 0);
  shuffle_last(blockDim.x);
}

[[noreturn]] void thread_main() {
  while (true) {
    (*running_kernel)();
    ++block.finished;
    threads[threadIdx.x].fiber.suspend();
  }
}

void run_block() {
  block = {};
  wake_all();
  while (!ready.empty() && !failure) {
    threadIdx = {unsigned(ready.back()), 0, 0};
    ready.pop_back();
    threads[threadIdx.x].fiber.resume(thread_main);
  }
  if (failure || block.finished == int(blockDim.x)) return;
  failure = std::ranges::any_of(block.waiting_lanes, std::identity())
                ? "a lane named in a warp's mask never reached it"
                : "a thread of the block never reached a barrier";
}

const char* check_launch(dim3 grid, int thread_count, size_t shared_bytes) {
  if (thread_count < 1 || thread_count > kMaxThreads) return "illegal launch: block size";
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return "illegal launch: empty grid";
  if (grid.x > 0x7fffffff || grid.y > 65535 || grid.z > 65535) return "illegal launch: grid size";
  if (shared_bytes > kMaxSharedBytes) return "illegal launch: shared memory size";
  return nullptr;
}

}  // namespace

bool run_grid(dim3 grid, int thread_count, size_t shared_bytes,
              const std::function<void()>& kernel) {
  if ((failure = check_launch(grid, thread_count, shared_bytes))) return false;
  const std::lock_guard lock(device);
  gridDim = grid;
  blockDim = thread_count;
  running_kernel = &kernel;
  // Of the exact size, so that AddressSanitizer sees an overrun.
  const std::unique_ptr<char[]> memory(new char[shared_bytes]);
  shared = memory.get();

  std::vector<uint64_t> blocks(uint64_t(grid.x) * grid.y * grid.z);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ranges::shuffle(blocks, order);
  for (const uint64_t number : blocks) {
    blockIdx = dim3(number % grid.x, number / grid.x % grid.y, number / grid.x / grid.y);
    memset(shared, 0xff, shared_bytes);  // NaN, or -1.
    run_block();
    if (failure) {
      for (Thread& thread : threads) thread.fiber.reset();
      return false;
    }
  }
  return true;
}

const char* last_failure() { return failure; }

char* shared_memory() { return shared; }

void fail(const char* why) {
  failure = why;
  threads[threadIdx.x].fiber.suspend();
  __builtin_unreachable();
}

bool meet_block(bool vote, int line) {
  if (block.at_barrier > 0 && line != block.barrier_line) {
    fail("threads of the block wait at different barriers");
  }
  block.barrier_line = line;
  block.vote |= vote;
  if (++block.at_barrier == int(blockDim.x)) {
    for (unsigned i = 0; i < blockDim.x; ++i) threads[i].result = block.vote;
    block.at_barrier = 0;
    block.vote = false;
    wake_all();
  }
  Thread& self = threads[threadIdx.x];
  self.fiber.suspend();
  return self.result;
}

uint64_t meet_warp(Exchange exchange, unsigned mask, uint64_t value, int source) {
  const int own_lane = threadIdx.x % kWarp, first = threadIdx.x - own_lane;
  if (!(mask >> own_lane & 1)) fail("a lane is missing from its own mask");
  if (exchange == Exchange::kShuffle && !(mask >> source & 1)) {
    fail("a shuffle reads a lane outside its mask");
  }
  Thread& self = threads[threadIdx.x];
  self.exchange = exchange;
  self.mask = mask;
  self.source = source;
  self.value = value;

  unsigned& waiting = block.waiting_lanes[first / kWarp];
  waiting |= 1u << own_lane;
  if ((waiting & mask) == mask) {
    waiting &= ~mask;
    unsigned votes = 0;
    for (int lane = 0; lane < kWarp; ++lane) {
      if (mask >> lane & 1) votes |= unsigned(threads[first + lane].value != 0) << lane;
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      if (!(mask >> lane & 1)) continue;
      Thread& other = threads[first + lane];
      if (other.exchange != exchange || other.mask != mask) {
        fail("lanes of a warp wait at different operations");
      }
      other.result = exchange == Exchange::kShuffle ? threads[first + other.source].value : votes;
      ready.push_back(first + lane);
    }
    shuffle_last(__builtin_popcount(mask));
  }
  self.fiber.suspend();
  return self.result;
}

}  // namespace emulator
