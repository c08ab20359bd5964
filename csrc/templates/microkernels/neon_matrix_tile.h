// The micro-kernel for i8mm, whose instruction does twice the work of a dot product. It reads the same panels.
#pragma once

#include "../quantized.h"
#include "integer_row.h"
#include "neon_instructions.h"

// Like `integer_tile`. An accumulator holds two rows of two columns, and an odd last row stands in for its partner.
template <int Rows, int Vectors, int Nr>
void matrix_tile(const Word* a, i64 a_stride, const Word* panel, i64 k, Word* to, i64 to_stride, Update update,
                 const PrefetchList& prefetches, Grouping grouping) {
  constexpr int pairs = (Rows + 1) / 2;
  const char *const *prefetch = prefetches.lines, *const *last_prefetch = prefetch + prefetches.count;
  auto each_vector_of_result = [](auto body) __attribute__((always_inline)) {
    UNROLLED for (int row = 0; row < Rows; ++row) UNROLLED for (int v = 0; v < Vectors; ++v) body(row, v);
  };
  if (update == kAssign)
    each_vector_of_result([&](int row, int v) { put(to + row * to_stride + v * kLanes, Vector{}); });
  for (const Word* end = a + k; a < end;) {
    const Word *a_header = a, *b_header = panel;
    a += kHeaderWords;
    panel += kHeaderWords * Nr;
    IntVector acc[pairs][Vectors][2] = {};
    for (i64 left = grouping.words; left > 0; left -= 2, a += 2, panel += 2 * Nr) {
      if (prefetch < last_prefetch) __builtin_prefetch(*prefetch++, 0, 2);
      auto two_words = [&](int row) { return load_bits<V<i64, 1>>(a + min(row, Rows - 1) * a_stride, 1)[0]; };
      IntVector rows[pairs];
      UNROLLED for (int pair = 0; pair < pairs; ++pair) {
        rows[pair] = (IntVector)V<i64, 2>{two_words(2 * pair), two_words(2 * pair + 1)};
      }
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        const Vector x = get(panel + v * kLanes), y = get(panel + Nr + v * kLanes);
        const IntVector columns[2] = {(IntVector)mix<0, 4, 1, 5>(x, y), (IntVector)mix<2, 6, 3, 7>(x, y)};
        UNROLLED for (int pair = 0; pair < pairs; ++pair) UNROLLED for (int half = 0; half < 2; ++half) {
          acc[pair][v][half] = multiply_matrices(acc[pair][v][half], rows[pair], columns[half]);
        }
      }
    }
    each_vector_of_result([&](int row, int v) {
      auto two_columns = [&](int half) { return ((V<i64, 2>)acc[row / 2][v][half])[row % 2]; };
      const IntVector correction = (IntVector)get(b_header + kCorrectionWord * Nr + v * kLanes);
      const IntVector sums = (IntVector)V<i64, 2>{two_columns(0), two_columns(1)} + correction;
      Word* place = to + row * to_stride + v * kLanes;
      if (grouping.is_exact) return put(place, (Vector)((IntVector)get(place) + sums));
      const Vector scaled = cast<float>(sums) * get(b_header + kScaleWord * Nr + v * kLanes);
      put(place, fma(scaled, broadcast(a_header[row * a_stride + kScaleWord]), get(place)));
    });
  }
  while (prefetch < last_prefetch) __builtin_prefetch(*prefetch++, 0, 2);
}

template <int Mr, int Nr>
TileKernel matrix_tiles(i64 rows, i64 columns) {
  TileKernel kernel;
  with_constant<Mr>(rows, [&](auto tile_rows) {
    with_constant<Nr / kLanes>(ceildiv(columns, kLanes),
                               [&](auto vectors) { kernel = matrix_tile<tile_rows, vectors, Nr>; });
  });
  return kernel;
}

// Every processor with i8mm has the dot product too, which serves for the GEMV and the corrections.
template <ElementType AType, int Mr, int Nr>
constexpr Microkernel matrix_microkernel(const char* name) {
  Microkernel row = integer_microkernel<NeonByteDot<AType>, AType, Mr, Nr>(name, "i8mm");
  row.kernel_for = matrix_tiles<Mr, Nr>;
  return row;
}
