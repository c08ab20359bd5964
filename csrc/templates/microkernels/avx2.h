// Micro-kernels for AVX2. A tile's accumulators take 12 of its 16 registers.
#pragma once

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
};
