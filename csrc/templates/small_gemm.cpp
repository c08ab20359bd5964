#include "small_gemm.h"

void small_gemm(Block a, Block b, i64 rows, i64 columns, i64 k, float* to, i64 to_stride, Update update) {
  for (i64 column = 0; column < columns; column += kNr)
    for (i64 row = 0; row < rows; row += kMr)
      with_constant<kMr>(rows - row, [&](auto tile_rows) {
        with_constant<kNr / kLanes>(ceildiv(columns - column, kLanes), [&](auto vectors) {
          register_tile<Float32Fma, tile_rows, vectors, 1>(a.from(row, 0).data, a.stride, a.step, b.data + column,
                                                           b.stride, k, to + row * to_stride + column, to_stride,
                                                           update);
        });
      });
}
