// Rows read two vectors at a time, for products that use each element only a few times.
//
// Widening is then much of the work. A 32-bit word holds two bfloat16, so a shift and a mask widen a whole vector of
// words into its even and its odd elements. The other operand is staged in the same order, which a sum does not mind.
#pragma once

#include "transpose.h"

constexpr int kPairLanes = 2 * kLanes;

struct Pair {
  Vector first, second;
};

template <class T>
INLINE Pair load_pair(const T* from, Constant<kPairLanes>) {
  if constexpr (__is_same(T, bfloat16)) {
    auto words = load_bits<V<int, kLanes>>(from, kLanes);
    if constexpr (in_register<Vector>) asm("" : "+v"(words));  // or it is loaded twice
    return {Vector(words << 16), Vector(words & ~0xffff)};
  } else {
    return {load<kLanes>(from, kLanes), load<kLanes>(from + kLanes, kLanes)};
  }
}

// The end of a row, and zeros after it.
template <class T>
inline Pair load_pair(const T* from, int count) {
  T padded[kPairLanes] = {};
  __builtin_memcpy(padded, from, count * sizeof(T));
  return load_pair(padded, Constant<kPairLanes>{});
}

// Calls `body(start, lanes)` for each pair of a row.
template <class Body>
INLINE void each_pair(i64 length, Body body) {
  i64 start = 0;
  for (; start + kPairLanes <= length; start += kPairLanes) body(start, Constant<kPairLanes>{});
  if (start < length) body(start, int(length - start));
}

// Copies a row, widened and in the order of its pairs. It writes whole pairs, so `to` needs room past the end.
template <class T>
INLINE void stage_pairs(const T* from, i64 length, float* to) {
  each_pair(length, [&](i64 at, auto used) {
    const Pair pair = load_pair(from + at, used);
    put(to + at, pair.first);
    put(to + at + kLanes, pair.second);
  });
}

// Where `stage_pairs` puts an element of a row of T.
template <class T>
INLINE i64 place_in_pairs(u64 index) {
  return __is_same(T, bfloat16) ? index / kPairLanes * kPairLanes + index % 2 * kLanes + index % kPairLanes / 2 : index;
}

// Calls `body(first, count)` for nearly equal tiles of at most Max rows. The count is a constant.
template <int Max, class Body>
INLINE void each_tile(i64 rows, Body body) {
  for (int first = 0, tiles = ceildiv(rows, Max); tiles > 0; --tiles) {
    const int count = tiles == 1 ? rows - first : int(rows - first) / tiles;
    with_constant<Max>(count, [&](auto constant) { body(first, constant); });
    first += count;
  }
}

// The sum of the two halves of a vector, again and again until N lanes are left.
template <int N, class X>
INLINE V<Lane<X>, N> folded(X x) {
  if constexpr (lanes<X> == N) {
    return x;
  } else {
    V<Lane<X>, lanes<X> / 2> halves[2];
    __builtin_memcpy(halves, &x, sizeof x);
    return folded<N>(halves[0] + halves[1]);
  }
}

// The sums of the lanes of two vectors, begun. `finish_sums` takes two of these.
INLINE Strip begin_sums(Vector first, Vector second) {
  const Strip a = folded<kStrip>(first), b = folded<kStrip>(second);
  return mix<0, 4, 1, 5>(a, b) + mix<2, 6, 3, 7>(a, b);
}

INLINE V<float, 4> finish_sums(Strip a, Strip b) { return folded<4>(mix<0, 1, 4, 5>(a, b) + mix<2, 3, 6, 7>(a, b)); }
