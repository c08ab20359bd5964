// The instructions that multiply integers and sum neighbouring products. All of them give exact sums.
//
// Each is a struct with
//   kr                          how many elements share a word
//   is_unsigned                 whether the elements of `a` are, so that they need an offset
//   max_group                   how many elements may be summed at most, between `start` and `finish`
//   start(correction)           the total before any product
//   multiply_add(total, a, b)   `total` plus the products of the elements in each lane
//   finish(total, correction)   the sums in int32, plus `correction`
// Where the vectors are not x86's, they are spelled out in plain arithmetic.
#pragma once

#include "register_tile.h"

using ShortVector = V<short, 2 * kLanes>;

// In each lane, the element of so many bits at that position, with its sign.
template <int Bits>
INLINE IntVector signed_element(IntVector x, int position) {
  return (IntVector)((V<unsigned, kLanes>)x << (32 - Bits - position * Bits)) >> (32 - Bits);
}

INLINE IntVector dot_of_shorts(IntVector a, IntVector b) {
  IntVector sums;
  if constexpr (in_register<IntVector>)
    asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
  else
    sums = signed_element<16>(a, 0) * signed_element<16>(b, 0) + signed_element<16>(a, 1) * signed_element<16>(b, 1);
  return sums;
}

// Of unsigned bytes in `a` and signed ones in `b`, in int16. The sums must fit.
INLINE ShortVector dot_of_byte_pairs(IntVector a, IntVector b) {
  ShortVector sums;
  const ShortVector x = (ShortVector)a, y = (ShortVector)b;
  if constexpr (in_register<IntVector>)
    asm("vpmaddubsw %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
  else
    sums = (x & 0xff) * (y << 8 >> 8) + (x >> 8 & 0xff) * (y >> 8);
  return sums;
}

// Keeps a chain of additions in its order. Compilers would regroup it, and run out of registers.
INLINE IntVector pinned(IntVector x) {
  if constexpr (in_register<IntVector>) asm volatile("" : "+v"(x));
  return x;
}

// For int8, widened to int16. `vpmaddubsw` would need as many multiplications, and saturates.
struct ShortDot {
  static constexpr int kr = 2, max_group = 512;
  static constexpr bool is_unsigned = false;
  INLINE IntVector start(IntVector) { return IntVector{}; }
  INLINE IntVector multiply_add(IntVector total, IntVector a, IntVector b) {
    // One statement, or the accumulators of a tile would wander between registers, and some would be spilled.
    if constexpr (in_register<IntVector>) {
      if (!__builtin_constant_p(total[0])) {
        IntVector products;
        asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(total), "=&v"(products) : "v"(a), "v"(b));
        return total;
      }
    }
    return total + dot_of_shorts(a, b);
  }
  INLINE IntVector finish(IntVector total, IntVector) { return total; }
};

// For int4 times int8, summed in int16: 16 products of at most 15 * 128 fit in each half of a lane.
struct NibbleDot {
  static constexpr int kr = 4, max_group = 32;
  static constexpr bool is_unsigned = true;
  INLINE IntVector start(IntVector) { return IntVector{}; }
  INLINE IntVector multiply_add(IntVector total, IntVector a, IntVector b) {
    return pinned((IntVector)((ShortVector)total + dot_of_byte_pairs(a, b)));
  }
  INLINE IntVector finish(IntVector total, IntVector correction) {
    return dot_of_shorts(total, splat<int, kLanes>(0x10001)) + correction;
  }
};

// VNNI: AVX-VNNI for 256 bits, and AVX-512 VNNI for 512.
struct ByteDot {
  static constexpr int kr = 4, max_group = 1024;
  static constexpr bool is_unsigned = true;
  INLINE IntVector start(IntVector correction) { return correction; }
  INLINE IntVector multiply_add(IntVector total, IntVector a, IntVector b) {
    if constexpr (!in_register<IntVector>)
      for (int at = 0; at < 4; ++at) total += (a >> 8 * at & 0xff) * signed_element<8>(b, at);
    else if constexpr (kLanes == 16)
      asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    else
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(a), "x"(b));
    return total;
  }
  INLINE IntVector finish(IntVector total, IntVector) { return total; }
};
