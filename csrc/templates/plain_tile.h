// A register tile in float32 or float64, for the templates whose operands need no widening and no table of
// micro-kernels.
#pragma once

#include "job.h"

template <class T>
constexpr int kLanesOf = VECTOR_BYTES / sizeof(T);
template <class T>
using VectorIn = V<T, kLanesOf<T>>;

// A matrix whose elements are broadcast one at a time.
template <class T>
struct Scalars {
  const T* data;
  i64 stride, step;  // from row to row, and along k
};

// Sets or adds to `Rows` rows of `to` the product of `a` and the matrix whose k-th row begins at `b_row(k)`. Of each
// vector of that, only `used` lanes are read.
template <int Rows, int Vectors, class T, class BRow, class Used>
INLINE void plain_tile(Scalars<T> a, BRow b_row, Used used, i64 k, T* to, i64 to_stride, bool adds) {
  constexpr int n = kLanesOf<T>;
  VectorIn<T> acc[Rows][Vectors];
  const T* rows[Rows];
  UNROLLED for (int row = 0; row < Rows; ++row) {
    rows[row] = a.data + row * a.stride;
    asm("" : "+r"(rows[row]));  // a register for each, and not a sum to work out each time
    UNROLLED for (int v = 0; v < Vectors; ++v) acc[row][v] = VectorIn<T>{};
  }
  for (i64 at = 0, place = 0; at < k; ++at, place += a.step) {
    const T* from = b_row(at);
    asm("" : "+r"(from));
    VectorIn<T> b[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) b[v] = load<n>(from + v * n, used);
    UNROLLED for (int row = 0; row < Rows; ++row) {
      const VectorIn<T> factor = splat<T, n>(rows[row][place]);
      UNROLLED for (int v = 0; v < Vectors; ++v) acc[row][v] = accumulate(acc[row][v], b[v], factor);
    }
  }
  UNROLLED for (int row = 0; row < Rows; ++row) UNROLLED for (int v = 0; v < Vectors; ++v) {
    T* place = to + row * to_stride + v * n;
    store(place, adds ? load<n>(place, n) + acc[row][v] : acc[row][v], n);
  }
}

// Copies a row, and touches nothing beyond it on either side.
template <class T>
INLINE void copy_exactly(const T* from, i64 length, T* to) {
  constexpr int n = kLanesOf<T>;
  if (length < n) return store(to, load<n>(from, length), length);
  for (i64 at = 0; at < length - n; at += n) {
    VectorIn<T> x = load<n>(from + at, n);
    asm("" : "+r"(at));  // or the loop becomes a call of memcpy, which is slow on short rows
    store(to + at, x, n);
  }
  store(to + length - n, load<n>(from + length - n, n), n);
}
