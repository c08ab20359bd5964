// An instruction set that exists only in the tests: 512-bit vectors, spelled in whatever the host has.
//
// Its first two rows have the shapes and types of AVX-512's. The third has other types and another tile than any real
// row, which shows that the GEMM driver takes all of them from the table.
#pragma once

#include "microkernels/pack.h"
#include "microkernels/register_tile.h"

struct EmulatedBf16Dot {
  using Accumulator = float;
  INLINE Vector multiply_add(Vector total, Vector b_words, const Word& a_word) {
    const IntVector a = broadcast_bits(a_word), b = (IntVector)b_words;
    return total + (Vector)(a & -65536) * (Vector)(b & -65536) + (Vector)(a << 16) * (Vector)(b << 16);
  }
};

struct EmulatedInt8Dot {
  using Accumulator = int;
  INLINE IntVector multiply_add(IntVector total, Vector b_words, const Word& a_word) {
    const IntVector a = broadcast_bits(a_word), b = (IntVector)b_words;
    for (int shift = 0; shift < 32; shift += 8) total += (a << shift >> 24) * (b << shift >> 24);
    return total;
  }
};

inline constexpr Microkernel kMicrokernels[] = {
    {
        .descriptor = {.name = "float32",
                       .mr = 6,
                       .nr = 64,
                       .kr = 1,
                       .a_type = kFloat32,
                       .b_type = kFloat32,
                       .accumulator_type = kFloat32,
                       .cpu_feature = ""},
        .pack_b = pack_panels<64>,
        .kernel_for = register_tiles<Float32Fma, 6, 64>,
    },
    {
        .descriptor = {.name = "bf16 dot",
                       .mr = 6,
                       .nr = 64,
                       .kr = 2,
                       .a_type = kBfloat16,
                       .b_type = kBfloat16,
                       .accumulator_type = kFloat32,
                       .cpu_feature = "avx512_bf16"},
        .pack_b = pack_panels<64>,
        .kernel_for = register_tiles<EmulatedBf16Dot, 6, 64>,
    },
    {
        .descriptor = {.name = "int8 dot",
                       .mr = 5,
                       .nr = 32,
                       .kr = 4,
                       .a_type = kInt8,
                       .b_type = kInt8,
                       .accumulator_type = kInt32,
                       .cpu_feature = ""},
        .pack_b = pack_panels<32>,
        .kernel_for = register_tiles<EmulatedInt8Dot, 5, 32>,
    },
};
