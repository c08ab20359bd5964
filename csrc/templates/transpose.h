// Transposes small blocks whose rows are contiguous, and widens them to float32.
#pragma once

#include "vectors.h"

constexpr int kStrip = kLanes < 8 ? 4 : 8;
using Strip = V<float, kStrip>;

// Picks from two vectors, in the same way within each group of four lanes. 4 to 7 name the second's lanes.
template <int... Picks>
INLINE Strip mix(Strip a, Strip b) {
#if VECTOR_BYTES < 32
#define PICKS Picks...
#else
#define PICKS (Picks + Picks / 4 * 4)..., (Picks + Picks / 4 * 4 + 4)...
#endif
#if defined(__clang__)
  return __builtin_shufflevector(a, b, PICKS);
#else
  return __builtin_shuffle(a, b, V<int, kStrip>{PICKS});
#endif
}

// Four elements of a row, and then, if there is room, of the fourth row after it.
INLINE Strip quarters(const float* from, [[maybe_unused]] i64 stride) {
#if defined(__AVX__)
  Strip both;
  asm("vmovups %1, %x0; vinsertf128 $1, %2, %0, %0"
      : "=&x"(both)
      : "m"(*(const float (*)[4])from), "m"(*(const float (*)[4])(from + 4 * stride)));
  return both;
#else
  return load<kStrip>(from, kStrip);
#endif
}

// The same, widened to float32.
template <class T>
INLINE Strip quarters(const T* from, [[maybe_unused]] i64 stride) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return Format<T>::decode(quarters(reinterpret_cast<const float*>(from), stride));
  } else if constexpr (kStrip == 8) {
    auto four = [](const T* start) { return load_bits<V<i64, 1>>(start, 1)[0]; };
    return Format<T>::decode((V<Bits<T>, kStrip>)V<i64, 2>{four(from), four(from + 4 * stride)});
  } else {
    return load<kStrip>(from, kStrip);
  }
}

// kStrip rows and at least four columns. The last four may overlap those before them.
template <class T>
INLINE void transpose_strip(const T* from, i64 stride, i64 columns, float* to, i64 to_stride) {
  auto four = [stride, to_stride](const T* source, float* target) __attribute__((always_inline)) {
    Strip in[4];
    UNROLLED for (int at = 0; at < 4; ++at) in[at] = quarters(source + at * stride, stride);
    Strip low[2] = {mix<0, 4, 1, 5>(in[0], in[1]), mix<0, 4, 1, 5>(in[2], in[3])};
    Strip high[2] = {mix<2, 6, 3, 7>(in[0], in[1]), mix<2, 6, 3, 7>(in[2], in[3])};
    store(target, mix<0, 1, 4, 5>(low[0], low[1]), kStrip);
    store(target + to_stride, mix<2, 3, 6, 7>(low[0], low[1]), kStrip);
    store(target + 2 * to_stride, mix<0, 1, 4, 5>(high[0], high[1]), kStrip);
    store(target + 3 * to_stride, mix<2, 3, 6, 7>(high[0], high[1]), kStrip);
  };
  for (i64 column = 0; column < columns - 4; column += 4) four(from + column, to + column * to_stride);
  four(from + columns - 4, to + (columns - 4) * to_stride);
}

template <class T>
void transpose(const T* from, i64 stride, i64 rows, i64 columns, float* to, i64 to_stride) {
  if (rows >= kStrip && columns >= 4) {
    for (i64 next = 0; next < rows; next += kStrip) {
      const i64 row = min(next, rows - kStrip);
      transpose_strip(from + row * stride, stride, columns, to + row, to_stride);
    }
    return;
  }
  for (i64 row = 0; row < rows; ++row)
    for (i64 column = 0; column < columns; ++column)
      store(to + column * to_stride + row, load<1>(from + row * stride + column, 1), 1);
}

inline void transpose(Block from, i64 rows, i64 columns, float* to, i64 to_stride) {
  transpose(from.data, from.stride, rows, columns, to, to_stride);
}
