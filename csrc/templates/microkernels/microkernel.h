// What a row of the table of micro-kernels holds. A micro-kernel computes one register tile of a GEMM.
#pragma once

#include "../operand.h"

// 32 bits: one accumulator, or the `kr` elements of an operand that are neighbours along k. Outside a micro-kernel,
// words are only copied and zeroed, so one GEMM driver serves every type, and counts k in words.
using Word = float;

// What to do with the product: write it, or add it to what is there.
enum Update { kAssign, kAccumulate };

// Multiplies some rows of A, which are contiguous, by one panel of B, [k][nr]. It writes whole vectors.
using TileKernel = void (*)(const Word* a, i64 a_stride, const Word* panel, i64 k, Word* to, i64 to_stride,
                            Update update, const PrefetchList& prefetches);

struct Microkernel {
  MicrokernelDescriptor descriptor;  // the part that Python reads
  // Packs a block of B into panels, [columns / nr][k][nr]. A needs no packing: its rows are read in place.
  void (*pack_b)(Reader& b, Range columns, Range k_range, Word* stage, Word* panels);
  // The kernel for a tile of so many rows and columns. More than mr or nr count as a full tile.
  TileKernel (*kernel_for)(i64 rows, i64 columns);
};
