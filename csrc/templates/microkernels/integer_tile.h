// Micro-kernels for integers. Each group is summed exactly in registers, then scaled and added to the result in memory.
#pragma once

#include "../quantized_gemv.h"
#include "integer_row.h"

template <class Dot, int Rows, int Vectors, int Nr>
void integer_tile(const Word* a, i64 a_stride, const Word* panel, i64 k, Word* to, i64 to_stride, Update update,
                  const PrefetchList& prefetches, Grouping grouping) {
  constexpr bool is_fixed = Dot::max_group == kMinGroup;  // so that the loop over a group unrolls whole
  constexpr int unroll = is_fixed ? kMinGroup / Dot::kr : 4;
  const i64 words = is_fixed ? unroll : grouping.words;
  const char *const *prefetch = prefetches.lines, *const *last_prefetch = prefetch + prefetches.count;
  auto each_accumulator = [](auto body) __attribute__((always_inline)) {
    UNROLLED for (int row = 0; row < Rows; ++row) UNROLLED for (int v = 0; v < Vectors; ++v) body(row, v);
  };
  if (update == kAssign) each_accumulator([&](int row, int v) { put(to + row * to_stride + v * kLanes, Vector{}); });
  for (const Word* end = a + k; a < end;) {
    const Word *a_header = a, *b_header = panel;
    auto correction = [&](int v) { return (IntVector)get(b_header + kCorrectionWord * Nr + v * kLanes); };
    IntVector acc[Rows][Vectors];
    each_accumulator([&](int row, int v) { acc[row][v] = Dot::start(correction(v)); });
    a += kHeaderWords;
    panel += kHeaderWords * Nr;
    i64 left = words;
    do {
      if (prefetch < last_prefetch) __builtin_prefetch(*prefetch++, 0, 2);
      UNROLLED for (int turn = 0; turn < unroll; ++turn) {
        IntVector b[Vectors];
        UNROLLED for (int v = 0; v < Vectors; ++v) b[v] = pinned((IntVector)get(panel + turn * Nr + v * kLanes));
        each_accumulator([&](int row, int v) {
          acc[row][v] = Dot::multiply_add(acc[row][v], broadcast_bits(a[row * a_stride + turn]), b[v]);
        });
      }
      a += unroll;
      panel += unroll * Nr;
    } while ((left -= unroll) > 0);
    if (!is_fixed && grouping.is_exact) {
      each_accumulator([&](int row, int v) {
        Word* place = to + row * to_stride + v * kLanes;
        put(place, (Vector)((IntVector)get(place) + Dot::finish(acc[row][v], correction(v))));
      });
      continue;
    }
    each_accumulator([&](int row, int v) {
      Word* place = to + row * to_stride + v * kLanes;
      const Vector sum = cast<float>(Dot::finish(acc[row][v], correction(v)));
      const Vector b_scale = get(b_header + kScaleWord * Nr + v * kLanes);
      put(place, fma(sum * b_scale, broadcast(a_header[row * a_stride + kScaleWord]), get(place)));
    });
  }
  while (prefetch < last_prefetch) __builtin_prefetch(*prefetch++, 0, 2);
}

template <class Dot, int Mr, int Nr>
TileKernel integer_tiles(i64 rows, i64 columns) {
  TileKernel kernel;
  with_constant<Mr>(rows, [&](auto tile_rows) {
    with_constant<Nr / kLanes>(ceildiv(columns, kLanes),
                               [&](auto vectors) { kernel = integer_tile<Dot, tile_rows, vectors, Nr>; });
  });
  return kernel;
}

// A `Microkernel::correct_b`. A's offset adds that many times the sum of B's elements to each product.
template <class Dot, int Offset, int Nr>
void correct_panels(Word* panels, i64 panel_count, i64 k, Grouping grouping) {
  const IntVector offsets = splat<int, kLanes>(Offset * 0x01010101u);
  const i64 step = (kHeaderWords + grouping.words) * Nr;
  for (Word *group = panels, *end = panels + panel_count * k * Nr; group < end; group += step)
    for (i64 column = 0; column < Nr; column += kLanes) {
      IntVector total{};
      for (i64 at = kHeaderWords * Nr; at < step; at += Nr)
        total = Dot::multiply_add(total, offsets, (IntVector)get(group + at + column));
      put(group + kCorrectionWord * Nr + column, (Vector)-Dot::finish(total, IntVector{}));
    }
}

template <class Dot, int Bits>
void integer_gemv(QuantizedGemm& job, i64 thread, i64 count) {
  quantized_gemv<IntegerWeights<Dot, Bits>>(job, thread, count);
}
