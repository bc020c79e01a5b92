// Boxes laid out so that one of them can meet a vector of others.
#pragma once

#include <array>
#include <vector>

#include "common/cpu/vector_math.h"

namespace pyops::cpu {

// Box<V> is a struct whose fields all have the type V. Each box takes one lane of a Box<Vec<A>>.
// The lanes after the last box hold NaN.
template <template <class> class Box, class A>
class BoxVectors {
 public:
  using Vector = Box<Vec<A>>;

  static PYOPS_INLINE Vector in_every_lane(const Box<A>& box) {
    const auto fields = bit_cast<Fields>(box);
    return [&]<int... I>(std::integer_sequence<int, I...>) {
      return Vector{broadcast(fields[I])...};
    }(std::make_integer_sequence<int, kFields>{});
  }

  int size() const { return int(vectors_.size()); }  // In vectors.
  PYOPS_INLINE const Vector& operator[](int index) const { return vectors_[index]; }

  void add(const Box<A>& box) {
    const int lane = boxes_++ % kLanes<A>;
    if (lane == 0) {
      Fields nans;
      nans.fill(kNaN<A>);
      vectors_.push_back(in_every_lane(bit_cast<Box<A>>(nans)));
    }
    const auto fields = bit_cast<Fields>(box);
    char* const target = reinterpret_cast<char*>(&vectors_.back()) + lane * sizeof(A);
    for (int i = 0; i < kFields; ++i) store_bits(target + i * kVectorBytes, fields[i]);
  }

 private:
  static constexpr int kFields = sizeof(Box<A>) / sizeof(A);
  using Fields = std::array<A, kFields>;

  std::vector<Vector> vectors_;
  int boxes_ = 0;
};

}  // namespace pyops::cpu
