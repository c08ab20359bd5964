// Micro-kernels for AArch64. A tile's accumulators take 24 of its 32 registers.
#pragma once

#include "neon_matrix_tile.h"
#include "pack.h"

inline constexpr Microkernel kMicrokernels[] = {
    {
        .descriptor = {.name = "float32",
                       .mr = 6,
                       .nr = 16,
                       .kr = 1,
                       .a_type = kFloat32,
                       .b_type = kFloat32,
                       .accumulator_type = kFloat32,
                       .cpu_feature = ""},
        .pack_b = pack_panels<16>,
        .kernel_for = register_tiles<NeonFma, 6, 16>,
    },
    {
        .descriptor = {.name = "bf16 dot",
                       .mr = 6,
                       .nr = 16,
                       .kr = 2,
                       .a_type = kBfloat16,
                       .b_type = kBfloat16,
                       .accumulator_type = kFloat32,
                       .cpu_feature = "bf16"},
        .pack_b = pack_panels<16>,
        .kernel_for = register_tiles<NeonBf16Dot, 6, 16>,
        .small_gemm = unpacked_tiles<NeonBf16Dot, 6, 16>,
    },
    matrix_microkernel<kInt8, 6, 16>("int8 i8mm"),
    matrix_microkernel<kInt4, 6, 16>("int4 i8mm"),
    integer_microkernel<NeonByteDot<kInt8>, kInt8, 6, 16>("int8 dot", "dot"),
    integer_microkernel<NeonByteDot<kInt4>, kInt4, 6, 16>("int4 dot", "dot"),
    integer_microkernel<NeonShortDot, kInt8, 6, 16>("int8", ""),
    integer_microkernel<NeonNibbleDot, kInt4, 6, 16>("int4", ""),
};
