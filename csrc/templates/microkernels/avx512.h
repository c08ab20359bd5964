// Micro-kernels for AVX-512. A tile's accumulators take 24 of its 32 registers.
#pragma once

#include "integer_row.h"
#include "pack.h"
#include "register_tile.h"

struct Avx512Fma : Float32Fma {
  static constexpr int memory_rows(int rows, int vectors) { return vectors == 1 ? rows : rows / 3; }

  // One instruction for the load, the broadcast and the multiplication, unless the address has an index.
  INLINE Vector multiply_add_from_memory(Vector total, Vector b, const Word& a) {
    asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(total) : "v"(b), "m"(a));
    return total;
  }
};

struct Avx512Bf16Dot {
  using Accumulator = float;
  INLINE Vector multiply_add(Vector total, Vector b, const Word& a) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(broadcast_bits(a)), "v"((IntVector)b));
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
        .kernel_for = register_tiles<Avx512Fma, 6, 64>,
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
        .kernel_for = register_tiles<Avx512Bf16Dot, 6, 64>,
        .small_gemm = unpacked_tiles<Avx512Bf16Dot, 6, 64>,
    },
    integer_microkernel<ByteDot, kInt8, 6, 64>("int8 VNNI", "avx512_vnni"),
    integer_microkernel<ByteDot, kInt4, 6, 64>("int4 VNNI", "avx512_vnni"),
    integer_microkernel<ShortDot, kInt8, 6, 64>("int8", ""),
    integer_microkernel<NibbleDot, kInt4, 6, 64>("int4", ""),
};
