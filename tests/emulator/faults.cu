// Small kernels, right and wrong, that show what the emulator catches. Run with a case's name.
#include <iostream>
#include <map>
#include <vector>

#include "common/cuda/kernel.cuh"

namespace {

using namespace pyops::cuda;

constexpr int kThreads = 128, kBlocks = 8;

// Each of these should leave data[i] == i.
using Kernel = void (*)(int*);

__device__ int own_index() { return blockIdx.x * kThreads + threadIdx.x; }

enum class Wait { kNone, kWarp, kBlock };

// Threads `kDistance` apart write each other's results.
template <int kDistance, Wait kWait>
__global__ void swap(int* data) {
  int* const stage = shared_memory<int>();
  stage[threadIdx.x ^ kDistance] = own_index() ^ kDistance;
  if (kWait == Wait::kWarp) __syncwarp();
  if (kWait == Wait::kBlock) __syncthreads();
  data[own_index()] = stage[threadIdx.x];
}

__global__ void exchange(int* data) {
  const int earlier = __popc(__ballot_sync(kAllLanes, lane_index() < 5));
  const int total = warp_sum(lane_index());
  const bool any = __syncthreads_or(threadIdx.x == 77);
  data[own_index()] = earlier == 5 && total == 31 * 16 && any ? own_index() : -2;
}

__global__ void follow_previous_block(int* data) {
  data[own_index()] = blockIdx.x == 0 ? own_index() : data[own_index() - kThreads] + kThreads;
}

template <int kOffset>
__global__ void load(int* data) {
  const int unused = load_vector<4>(data + kOffset).item[0];
  data[own_index()] = own_index() + 0 * unused;
}

__global__ void skip_barrier(int*) {
  if (threadIdx.x != 5) __syncthreads();
}

__global__ void split_barrier(int*) {
  if (threadIdx.x % 2) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

__global__ void skip_shuffle(int*) {
  if (lane_index() < 16) warp_sum(1);
}

__global__ void overrun_shared(int* data) { data[0] = shared_memory<int>()[threadIdx.x + 1]; }
__global__ void overrun_global(int* data) { data[own_index() + 1] = 0; }
__global__ void overflow(int* data) { data[0] = own_index() * (1 << 30); }

struct Case {
  Kernel kernel = swap<1, Wait::kBlock>;
  dim3 grid = kBlocks;
  int threads = kThreads;
  size_t shared_bytes = kThreads * sizeof(int);
};

const std::map<std::string, Case> kCases = {
    {"barrier", {swap<64, Wait::kBlock>}},
    {"missing_barrier", {swap<64, Wait::kNone>}},
    {"warp_barrier_between_warps", {swap<64, Wait::kWarp>}},
    {"warp_barrier", {swap<1, Wait::kWarp>}},
    {"missing_warp_barrier", {swap<1, Wait::kNone>}},
    {"exchange", {exchange}},
    {"block_order", {follow_previous_block}},
    {"aligned_load", {load<4>}},
    {"misaligned_load", {load<2>}},
    {"skipped_barrier", {skip_barrier}},
    {"split_barrier", {split_barrier}},
    {"skipped_shuffle", {skip_shuffle}},
    {"too_many_threads", {.threads = 1025}},
    {"empty_grid", {.grid = 0}},
    {"tall_grid", {.grid = {1, 65536}}},
    {"deep_grid", {.grid = {1, 1, 65536}}},
    {"too_much_shared_memory", {.shared_bytes = 48 * 1024 + 1}},
    {"shared_overrun", {overrun_shared}},
    {"global_overrun", {overrun_global}},
    {"integer_overflow", {overflow}},
};

void run(const Case& chosen) {
  std::vector<int> data(kBlocks * kThreads, -1);
  const cudaError_t status = start_kernel(chosen.kernel, chosen.grid, chosen.threads,
                                          chosen.shared_bytes, nullptr, data.data());
  int wrong = 0;
  for (int i = 0; i < std::ssize(data); ++i) wrong += data[i] != i;
  std::cout << (status != cudaSuccess ? cudaGetErrorString(status)
                : wrong               ? "wrong"
                                      : "right")
            << '\n';
}

}  // namespace

int main(int count, char** names) {
  for (int i = 1; i < count; ++i) run(kCases.at(names[i]));
}
