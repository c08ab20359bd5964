// Micro-kernels for any processor, in the compiler's own 128-bit vectors.
#pragma once

#include "integer_row.h"
#include "pack.h"
#include "register_tile.h"

inline constexpr Microkernel kMicrokernels[] = {
    {
        .descriptor = {.name = "float32",
                       .mr = 6,
                       .nr = 8,
                       .kr = 1,
                       .a_type = kFloat32,
                       .b_type = kFloat32,
                       .accumulator_type = kFloat32,
                       .cpu_feature = ""},
        .pack_b = pack_panels<8>,
        .kernel_for = register_tiles<Float32Fma, 6, 8>,
    },
    integer_microkernel<ShortDot, kInt8, 6, 8>("int8", ""),
    integer_microkernel<NibbleDot, kInt4, 6, 8>("int4", ""),
};
