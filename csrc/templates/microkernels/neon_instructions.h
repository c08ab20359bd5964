// Arm's instructions for products, as register_tile.h and integer_dot.h want them.
//
// Only the assembler is told of the optional ones, so one library serves every AArch64 processor.
#pragma once

#include "integer_dot.h"

// Another architecture compiles this file only to read the descriptors of the rows.
#if defined(__aarch64__)
#define NEON(...) asm(__VA_ARGS__)
#else
#define NEON(...) __builtin_trap()
#endif
#define OPTIONAL ".arch armv8.6-a\n"

// The forms "by element" take A's word from a lane, so it needs no broadcast.
struct NeonFma {
  using Accumulator = float;
  INLINE Vector multiply_add(Vector total, Vector b, const Word& a) {
    NEON("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(total) : "w"(b), "w"(a));
    return total;
  }
};

struct NeonBf16Dot {
  using Accumulator = float;
  INLINE Vector multiply_add(Vector total, Vector b, const Word& a) {
    NEON(OPTIONAL "bfdot %0.4s, %1.8h, %2.2h[0]" : "+w"(total) : "w"(b), "w"(a));
    return total;
  }
};

// What the integer instructions share: their sums are in int32 throughout. Only int4 comes with an offset.
template <int Kr, bool IsUnsigned>
struct NeonIntegers {
  static constexpr int kr = Kr, max_group = 1024;
  static constexpr bool is_unsigned = IsUnsigned;
  INLINE IntVector start(IntVector correction) { return is_unsigned ? correction : IntVector{}; }
  INLINE IntVector finish(IntVector total, IntVector) { return total; }
};

// The dot product of signed bytes. The nibbles of int4 are those too.
template <ElementType AType>
struct NeonByteDot : NeonIntegers<4, AType == kInt4> {
  INLINE IntVector multiply_add(IntVector total, IntVector a, IntVector b) {
    NEON(OPTIONAL "sdot %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(a), "w"(b));
    return total;
  }
};

// Without it, int8 is widened to int16. A tile sorts each operand once, into its even elements and then its odd ones.
struct NeonShortDot : NeonIntegers<2, false> {
  INLINE ShortVector sorted(IntVector words) {
    const ShortVector x = (ShortVector)words;
    return ShortVector{x[0], x[2], x[4], x[6], x[1], x[3], x[5], x[7]};
  }
  INLINE IntVector multiply_add(IntVector total, IntVector a, IntVector b) {
    NEON("smlal %0.4s, %1.4h, %2.4h\n smlal2 %0.4s, %1.8h, %2.8h" : "+&w"(total) : "w"(sorted(a)), "w"(sorted(b)));
    return total;
  }
};

// And int4 is multiplied in bytes, as two products of at most 15 * 128 fit in int16.
struct NeonNibbleDot : NeonIntegers<4, true> {
  INLINE IntVector multiply_add(IntVector total, IntVector a, IntVector b) {
    [[maybe_unused]] IntVector low, high;
    NEON("smull %1.8h, %3.8b, %4.8b\n smull2 %2.8h, %3.16b, %4.16b\n addp %1.8h, %1.8h, %2.8h\n sadalp %0.4s, %1.8h"
         : "+w"(total), "=&w"(low), "=&w"(high)
         : "w"(a), "w"(b));
    return total;
  }
};

// i8mm: `a` and `b` each hold two rows of 8 bytes, and `total` is a 2 x 2 tile.
INLINE IntVector multiply_matrices(IntVector total, IntVector a, IntVector b) {
  NEON(OPTIONAL "smmla %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(a), "w"(b));
  return total;
}
