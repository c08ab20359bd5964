// Micro-kernels for AVX2. A tile's accumulators take 12 of its 16 registers.
#pragma once

#include "integer_row.h"
#include "pack.h"
#include "register_tile.h"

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
        .kernel_for = register_tiles<Float32Fma, 6, 16>,
    },
    integer_microkernel<ByteDot, kInt8, 6, 16>("int8 VNNI", "avx_vnni"),
    integer_microkernel<ByteDot, kInt4, 6, 16>("int4 VNNI", "avx_vnni"),
    integer_microkernel<ShortDot, kInt8, 6, 16>("int8", ""),
    integer_microkernel<NibbleDot, kInt4, 6, 16>("int4", ""),
};
