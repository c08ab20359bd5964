// An instruction set that exists only in the tests: 512-bit vectors, spelled in whatever the host has.
//
// Its rows have the shapes and types of AVX-512's.
#pragma once

#include "microkernels/integer_row.h"
#include "microkernels/pack.h"
#include "microkernels/register_tile.h"

struct EmulatedBf16Dot {
  using Accumulator = float;
  INLINE Vector multiply_add(Vector total, Vector b_words, const Word& a_word) {
    const IntVector a = broadcast_bits(a_word), b = (IntVector)b_words;
    return total + (Vector)(a & -65536) * (Vector)(b & -65536) + (Vector)(a << 16) * (Vector)(b << 16);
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
        .small_gemm = unpacked_tiles<EmulatedBf16Dot, 6, 64>,
    },
    integer_microkernel<ByteDot, kInt8, 6, 64>("int8 VNNI", "avx512_vnni"),
    integer_microkernel<ByteDot, kInt4, 6, 64>("int4 VNNI", "avx512_vnni"),
    integer_microkernel<ShortDot, kInt8, 6, 64>("int8", ""),
    integer_microkernel<NibbleDot, kInt4, 6, 64>("int4", ""),
};
