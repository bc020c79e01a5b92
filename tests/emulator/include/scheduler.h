// Runs a CUDA grid on one host thread, with each thread of a block as a fiber.
//
// Blocks and threads run in a new random order each time, and a thread runs until it has to wait,
// so code that leans on lockstep or lacks a barrier reads poison or stale values.
#pragma once

#include <cstdint>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Returns false if the launch is illegal or a thread fails; last_failure() then says why.
bool run_grid(dim3 grid, int threads, size_t shared_bytes, const std::function<void()>& kernel);
const char* last_failure();

// The rest is for a running thread.

char* shared_memory();
[[noreturn]] void fail(const char* why);

// Waits for the whole block to reach the barrier on `line`. Returns whether any thread voted.
bool meet_block(bool vote, int line);

enum class Exchange { kNothing, kBallot, kShuffle };

// Waits for the lanes in `mask`. Returns their votes, or the value of lane `source`.
uint64_t meet_warp(Exchange exchange, unsigned mask, uint64_t value, int source = 0);

}  // namespace emulator
