// Lays out blocks for the bfloat16 dot product, which takes two neighbours along k from each 32-bit word.
//
// The first of the two is the word's lower half, and a last one without a neighbour gets a zero. The elements must be
// numbers that bfloat16 holds, or `rounded_float`s. Both functions write whole vectors, and can work in place.
#pragma once

#include "vectors.h"

// For k along the columns: each row is narrowed.
template <class T>
void pair_columns(const T* from, i64 stride, i64 rows, i64 columns, float* to, i64 to_stride) {
  for (i64 row = 0; row < rows; ++row, from += stride, to += to_stride)
    each_vector(columns, [&](i64 at, auto used) {
      store(reinterpret_cast<bfloat16*>(to) + at, load<kLanes>(from + at, used), kLanes);
    });
}

// For k along the rows: each two rows are interleaved into one.
template <class T>
void pair_rows(const T* from, i64 stride, i64 rows, i64 columns, float* to, i64 to_stride) {
  auto bits = [](const T* place, int used) { return (V<unsigned, kLanes>)load<kLanes>(place, used); };
  for (; rows >= 2; rows -= 2, from += 2 * stride, to += to_stride)
    each_vector(columns, [&](i64 at, auto used) {
      put(to + at, (Vector)(bits(from + at, used) >> 16 | bits(from + stride + at, used)));
    });
  if (rows) each_vector(columns, [&](i64 at, auto used) { put(to + at, (Vector)(bits(from + at, used) >> 16)); });
}
