// Vectors, rows and blocks: what all templates are written in.
//
// This folder is built once for each instruction set, with VECTOR_BYTES set to its width.
#pragma once

// clang-format off: each needs those before it
#include "../../pycompile/inductor/cpp/prelude.h"
#include "../../pycompile/inductor/cpp/approximation.h"
#include "../../pycompile/inductor/cpp/exponential.h"
#include "../../pycompile/inductor/cpp/trigonometric.h"
#include "../../pycompile/inductor/cpp/elementary.h"
// clang-format on
#include "structs.h"

#define UNROLLED _Pragma("GCC unroll 16")

constexpr int kLanes = VECTOR_BYTES / 4;
constexpr int kLine = 16;  // floats in a cache line
using Vector = V<float, kLanes>;

INLINE i64 ceildiv(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 unit) { return ceildiv(a, unit) * unit; }
INLINE Vector broadcast(float value) { return splat<float, kLanes>(value); }
INLINE Vector get(const float* from) { return load<kLanes>(from, kLanes); }
INLINE void put(float* to, Vector x) { store(to, x, kLanes); }

// For the weights of a softmax. As in ATen's attention none is subnormal, which would slow each product a hundredfold.
INLINE Vector normal_exp(Vector x) { return FloatExp(x, -87.3).exp(); }

struct Range {
  i64 first, count;
};

// One of `pieces` nearly equal pieces, which begin at multiples of `unit`.
INLINE Range piece(i64 length, i64 index, i64 pieces, i64 unit) {
  const i64 first = share(length, index, pieces, unit);
  return {first, share(length, index + 1, pieces, unit) - first};
}

// A row stride that keeps the rows of a block in different sets of the cache.
INLINE i64 padded_stride(i64 length) { return round_up(length, kLine) | kLine; }

INLINE float sum_of_lanes(Vector x) {
  return across_lanes(x, [](auto a, auto b) { return a + b; })[0];
}

// A float32 in memory that is rounded to bfloat16 as it is read.
struct rounded_float {
  float value;
};
FORMAT(rounded_float, float, narrowed<bfloat16>(x), x)

// Calls `body` with `data` as a pointer to its elements, which are of a type that widens to float32.
template <class Body>
INLINE void typed(const void* data, ElementType type, Body body) {
  if (type == kFloat32) return body(static_cast<const float*>(data));
  if (type == kBfloat16) return body(static_cast<const bfloat16*>(data));
  body(static_cast<const float16*>(data));
}

template <int N>
struct Constant {
  constexpr operator int() const { return N; }
};

// Calls `body` with a number from 1 to Max as a constant. A larger number counts as Max.
template <int Max, class Body>
INLINE void with_constant(i64 number, Body body) {
  if constexpr (Max > 1)
    if (number < Max) return with_constant<Max - 1>(number, body);
  body(Constant<Max>{});
}

// Calls `body(start, lanes)` for each vector of a row.
template <class Body>
INLINE void each_vector(i64 length, Body body) {
  i64 start = 0;
  for (; start + kLanes <= length; start += kLanes) body(start, Constant<kLanes>{});
  if (start < length) body(start, int(length - start));
}

// Copies a row, widened to float32. It writes whole vectors, so `to` needs room past the end.
template <class T>
INLINE void copy_row(const T* from, i64 length, float* to) {
  each_vector(length, [&](i64 at, auto used) {
    if (sizeof(T) < sizeof(float) && used < kLanes &&
        at > 0) {  // few hosts can mask 16-bit loads, so this one overlaps
      put(to + at, Vector{});
      put(to + length - kLanes, load<kLanes>(from + length - kLanes, kLanes));
    } else {
      put(to + at, load<kLanes>(from + at, used));
    }
  });
}

// Stores a row of float32, rounded to the type of `to`.
template <class T>
INLINE void store_row(const float* from, i64 length, T* to) {
  each_vector(length, [&](i64 at, auto used) {
    Vector x = load<kLanes>(from + at, used);
    if constexpr (sizeof(T) < sizeof(float)) x = narrowed<T>(x);
    store(to + at, x, used);
  });
}

// Fills a row with `value`. It writes whole vectors, so `to` needs room past the end.
INLINE void fill_row(float* to, i64 length, float value) {
  Vector filler = broadcast(value);
  asm("" : "+m"(filler));  // or the loop becomes a call of memset, which is slow on short rows
  for (i64 at = 0; at < length; at += kLanes) put(to + at, filler);
}

// A strided view of a small matrix.
struct Block {
  const float* data;
  i64 stride;    // from row to row
  i64 step = 1;  // from column to column
  Block transposed() const { return {data, step, stride}; }
  Block from(i64 row, i64 column) const { return {data + row * stride + column * step, stride, step}; }
};
