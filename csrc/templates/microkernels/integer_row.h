// The rows of the table for integers. Their functions take long to compile, so only table.cpp sees the definitions.
#pragma once

#include "integer_dot.h"
#include "pack.h"

template <class Dot, int Mr, int Nr>
TileKernel integer_tiles(i64 rows, i64 columns);

template <class Dot, int Offset, int Nr>
void correct_panels(Word* panels, i64 panel_count, i64 k, Grouping grouping);

template <class Dot, int Bits>
void integer_gemv(QuantizedGemm& job, i64 thread, i64 count);

// The row for an A of int8 or int4, and a B of int8.
template <class Dot, ElementType AType, int Mr, int Nr>
constexpr Microkernel integer_microkernel(const char* name, const char* cpu_feature) {
  constexpr int bits = kElementBits[AType], offset = Dot::is_unsigned ? 1 << (bits - 1) : 0;
  return {
      .descriptor = {.name = name,
                     .mr = Mr,
                     .nr = Nr,
                     .kr = Dot::kr,
                     .a_type = AType,
                     .b_type = kInt8,
                     .accumulator_type = kInt32,
                     .cpu_feature = cpu_feature},
      .pack_b = pack_panels<Nr>,
      .kernel_for = integer_tiles<Dot, Mr, Nr>,
      .a_offset = offset,
      .max_group = Dot::max_group,
      .correct_b = correct_panels<Dot, offset, Nr>,
      .gemv = integer_gemv<Dot, bits>,
  };
}
