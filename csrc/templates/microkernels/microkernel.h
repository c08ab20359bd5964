// What a row of the table of micro-kernels holds. A micro-kernel computes one register tile of a GEMM.
#pragma once

#include "../operand.h"

// 32 bits: one accumulator, or the `kr` elements of an operand that are neighbours along k. Outside a micro-kernel,
// words are only copied and zeroed, so one GEMM driver serves every type, and counts k in words.
using Word = float;

// What to do with the product: write it, or add it to what is there.
enum Update { kAssign, kAccumulate };

// How an integer micro-kernel's operands are divided along k, as `Staging` lays them out.
struct Grouping {
  i64 words = 0;          // in a group, without its header
  bool is_exact = false;  // whether the sums stay int32, and are not scaled
};

// Multiplies some rows of A, which are contiguous, by one panel of B, [k][nr]. It writes whole vectors.
using TileKernel = void (*)(const Word* a, i64 a_stride, const Word* panel, i64 k, Word* to, i64 to_stride,
                            Update update, const PrefetchList& prefetches, Grouping grouping);

// Multiplies blocks that lie in a cache, without packing. See small_gemm.h.
using SmallGemm = void (*)(Block a, Block b, i64 rows, i64 columns, i64 k, Word* to, i64 to_stride, Update update);

struct Microkernel {
  MicrokernelDescriptor descriptor;  // the part that Python reads
  // Packs a block of B into panels, [columns / nr][k][nr]. A needs no packing: its rows are read in place.
  void (*pack_b)(Reader& b, Range columns, Range k_range, Word* stage, Word* panels);
  // The kernel for a tile of so many rows and columns. More than mr or nr count as a full tile.
  TileKernel (*kernel_for)(i64 rows, i64 columns);
  SmallGemm small_gemm = nullptr;  // for attention, if the row is bfloat16's

  // The rest is for integers alone.
  i64 a_offset = 0;   // added to the elements of A, for an instruction that takes them unsigned
  i64 max_group = 0;  // elements that are summed before the accumulators are scaled
  // Fills in the corrections for `a_offset`, in panels of so many words that `pack_b` has packed.
  void (*correct_b)(Word* panels, i64 panel_count, i64 k, Grouping grouping) = nullptr;
  // Computes a product with few rows, in which the weights are of `a_type`.
  void (*gemv)(QuantizedGemm& job, i64 thread, i64 count) = nullptr;
};
