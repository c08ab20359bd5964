#include "small_gemm.h"

void small_gemm(Block a, Block b, i64 rows, i64 columns, i64 k, float* to, i64 to_stride, Update update) {
  unpacked_tiles<Float32Fma, kMr, kNr>(a, b, rows, columns, k, to, to_stride, update);
}
