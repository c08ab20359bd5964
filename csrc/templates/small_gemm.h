// GEMMs on blocks that lie in a cache, without packing.
#pragma once

#include "microkernels/table.h"

// `to` gets a [rows x k] times b [k x columns], in whole vectors. `a` may have any strides; the rows of `b` are
// contiguous.
void small_gemm(Block a, Block b, i64 rows, i64 columns, i64 k, float* to, i64 to_stride, Update update);

// The same for a row of the table of micro-kernels. Blocks, and k, are then in that row's words.
SmallGemm small_gemm_of(i64 row);
