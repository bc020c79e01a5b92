// Groups of lanes that gather rows: the channels of one head, at a cell or a query.
//
// The lanes of a group take turns at two jobs. Each works out the four terms of one item, such as a
// point, and passes them on in shared memory. Then each goes through all the group's terms for its
// own channels. So nothing is worked out twice, and a group reads a row in one access.
#pragma once

#include "common/cuda/byte_offset.cuh"
#include "deformable_attention/math.h"

namespace pyops::deformable_attention {

constexpr int kGroupThreads = 256;  // In a block.
constexpr int kMinGroupSize = 4;
constexpr int kTaps = 4;
constexpr int kVectorChannels = 4;
constexpr int kNoRow = -1;

// Calls f.operator()<T, V>(), where a lane takes V channels of type T: a vector if all `views`
// allow it, or else one. Their last axis is the channels, and their second the rows.
template <class F>
void dispatch_lanes(std::initializer_list<View> views, F f) {
  dispatch_float(views.begin()->dtype, [&]<class T>() {
    if constexpr (sizeof(T) <= 4) {
      const auto has_vectors = [](View view) {
        const bool has_short_stride = view.stride[1] * sizeof(T) <= INT32_MAX;
        std::swap(view.size[1], view.size[3]);
        std::swap(view.stride[1], view.stride[3]);
        return has_short_stride && cuda::has_channel_vectors<T, kVectorChannels>(view);
      };
      if (std::all_of(views.begin(), views.end(), has_vectors)) {
        return f.template operator()<T, kVectorChannels>();
      }
    }
    f.template operator()<T, 1>();
  });
}

// A group has a power of two of lanes, enough for a row if a warp has that many. Longer rows are
// taken in slabs.
class Groups {
 public:
  Groups(int channels, int lane_channels) {
    while (size() < kMinGroupSize || (size() < cuda::kWarp && size() * lane_channels < channels)) {
      ++shift_;
    }
  }

  PYOPS_INLINE int size() const { return 1 << shift_; }
  PYOPS_INLINE int per_block() const { return kGroupThreads >> shift_; }
  __device__ __forceinline__ int index() const { return threadIdx.x >> shift_; }
  __device__ __forceinline__ int member() const { return threadIdx.x & (size() - 1); }

  // Where the group's items start in an Exchange. The gap puts groups on different banks.
  __device__ __forceinline__ int first_slot() const { return index() * (size() + 1); }

 private:
  int shift_ = 0;
};

template <class A>
struct Terms {
  cuda::Vector<int, kTaps> rows;
  cuda::Vector<A, kTaps> weights;
};

// A block's shared memory.
template <class A>
struct Exchange {
  static constexpr int kSlots = kGroupThreads + kGroupThreads / kMinGroupSize;

  cuda::Vector<int, kTaps> rows[kSlots];
  cuda::Vector<A, kTaps> weights[kSlots];
};

// One lane's V channels of evenly spaced rows.
template <class T, int V>
class Rows {
 public:
  __device__ __forceinline__ Rows(const T* first, int64_t stride)
      : first_(first), stride_bytes_(Stride(stride * sizeof(T))) {}

  // kNoRow is not read, and gives zeros.
  __device__ __forceinline__ cuda::Vector<T, V> operator[](int row) const {
    if (row < 0) return {};
    return cuda::load_vector<V>(cuda::add_bytes(first_, int64_t(row) * stride_bytes_));
  }

 private:
  // With a short stride, an address takes one instruction.
  using Stride = std::conditional_t<V == 1, int64_t, int>;

  const T* first_;
  Stride stride_bytes_;
};

template <class A, class T, int V>
__device__ __forceinline__ void add_row(cuda::Vector<A, V>& sums, A weight,
                                        const cuda::Vector<T, V>& row) {
#pragma unroll
  for (int c = 0; c < V; ++c) sums.item[c] = multiply_add(weight, A(row.item[c]), sums.item[c]);
}

template <class T, class A, int V>
__device__ __forceinline__ void store_row(T* target, const cuda::Vector<A, V>& sums) {
  if constexpr (V == 1) {
    *target = T(sums.item[0]);
  } else {
    cuda::Vector<T, V> row;
#pragma unroll
    for (int c = 0; c < V; ++c) row.item[c] = T(sums.item[c]);
    cuda::store_vector(target, row);
  }
}

// Adds the terms of items 0 to count - 1 to `sums`, in order. The whole warp calls this, and each
// group has its own count. For any later item, `terms_of` must give kNoRow and weights of zero.
template <class T, class A, int V, class F>
__device__ __forceinline__ void add_terms(Groups groups, const Rows<T, V>& rows, int count,
                                          cuda::Vector<A, V>& sums, F terms_of) {
  constexpr int kItemsInFlight = 2;
  Exchange<A>& exchange = *cuda::shared_memory<Exchange<A>>();
  const int first_slot = groups.first_slot();

  for (int item = 0; __any_sync(cuda::kAllLanes, item < count); item += kItemsInFlight) {
    const int slot = first_slot + (item & (groups.size() - 1));
    if (slot == first_slot) {
      const Terms<A> terms = terms_of(item + groups.member());
      __syncwarp();  // The last terms may still be in use.
      exchange.rows[slot + groups.member()] = terms.rows;
      exchange.weights[slot + groups.member()] = terms.weights;
      __syncwarp();
    }
    cuda::Vector<T, V> loaded[kItemsInFlight][kTaps];
#pragma unroll
    for (int i = 0; i < kItemsInFlight; ++i) {
      const auto indices = exchange.rows[slot + i];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) loaded[i][tap] = rows[indices.item[tap]];
    }
#pragma unroll
    for (int i = 0; i < kItemsInFlight; ++i) {
      const auto weights = exchange.weights[slot + i];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) add_row(sums, weights.item[tap], loaded[i][tap]);
    }
  }
}

// One head of one image. `index` counts through both.
struct Head {
  int64_t index, image;
  int head;
};

// Calls f(head) for this block's share of the heads, which lie along the grid's y.
template <class F>
__device__ __forceinline__ void for_each_head(const Problem& problem, F f) {
  const int heads = problem.heads();
  for (int64_t index = blockIdx.y; index < problem.images() * heads; index += gridDim.y) {
    const int64_t image = index / heads;
    f(Head{index, image, int(index - image * heads)});
  }
}

}  // namespace pyops::deformable_attention
