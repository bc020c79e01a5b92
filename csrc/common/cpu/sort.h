// A stable radix sort by integer keys, which is several times quicker than a comparison sort.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <vector>

namespace pyops::cpu {

// Argsort: the indices below `count` in ascending order of key(index), a uint64_t. Equal keys keep
// the order of their indices.
template <class Key>
std::vector<int> order_by(int count, Key key) {
  constexpr int kFewItems = 64, kBuckets = 256;
  std::vector<uint64_t> keys(count);
  uint64_t varying_bits = 0;
  for (int i = 0; i < count; ++i) keys[i] = key(i), varying_bits |= keys[i] ^ keys[0];
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (count <= kFewItems) {
    std::ranges::sort(order, {}, [&](int i) { return std::pair(keys[i], i); });
    return order;
  }
  // Each pass sorts by eight bits, starting from the lowest. Bits that are the same in all keys are
  // skipped.
  for (std::vector<int> next(count); varying_bits; order.swap(next)) {
    const int shift = std::countr_zero(varying_bits);
    varying_bits &= ~(uint64_t(kBuckets - 1) << shift);
    int starts[kBuckets] = {};
    for (const uint64_t value : keys) ++starts[(value >> shift) % kBuckets];
    std::exclusive_scan(starts, starts + kBuckets, starts, 0);
    for (const int i : order) next[starts[(keys[i] >> shift) % kBuckets]++] = i;
  }
  return order;
}

// A key for sorting by `value` in descending order. All NaNs are equal and come first, and -0
// equals 0.
inline uint64_t descending_key(double value) {
  const uint64_t bits = std::bit_cast<uint64_t>(value + 0.0), sign = uint64_t(1) << 63;
  // A double that came from a float has zeros in its low bits. Subtracting keeps them zero, where
  // inverting would not, so the sort can skip them.
  return value != value ? 0 : bits & sign ? bits : sign - bits;
}

}  // namespace pyops::cpu
