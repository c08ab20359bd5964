// Reads operands that are integers times scales.
#pragma once

#include "operand.h"

// The words before each group of a staged row.
enum GroupHeader { kScaleWord, kCorrectionWord, kHeaderWords };

// How rows of integers become the words that a micro-kernel reads.
//
// For the float32 micro-kernel they are dequantized. For an integer one, each group becomes a header and its elements,
// padded with zeros. The scales thus travel with the elements, and the GEMM driver packs both as it would floats.
struct Staging {
  const Quantization& quantization;
  i64 kr;      // elements in a word: one float32, two int16 or four bytes
  i64 group;   // elements under one header. It divides the quantization's group, unless that is a whole row.
  i64 offset;  // added to each byte

  // Writes some rows, `stride` words apart. `columns` counts words, and takes in whole groups.
  void stage(const Operand& operand, i64 batch, Range rows, Range columns, float* to, i64 stride) const;

  Prefetcher prefetcher(const Operand& operand, i64 batch, Range rows, Range columns, i64 calls) const;
};

// The address of an element. One of int4 must be the first in its byte.
INLINE const u8* element_at(const void* data, ElementType type, i64 position) {
  return static_cast<const u8*>(data) + (position * kElementBits[type] >> 3);
}

// Like `typed`, with int8 too, as zero points have it.
template <class Body>
INLINE void typed_numbers(const PerGroup& numbers, Body body) {
  if (numbers.type == kInt8) return body(static_cast<const i8*>(numbers.data));
  typed(numbers.data, numbers.type, body);
}

// One scale or zero point, or `absent` if there are none.
INLINE float number_at(const PerGroup& numbers, i64 position, float absent) {
  if (numbers.data) typed_numbers(numbers, [&](auto* data) { absent = load<4>(data + position, 1)[0]; });
  return absent;
}

// A scale for a group's sum. An infinite one makes NaN, as it would of the group's zeros.
template <class X>
INLINE X finite_or_nan(X scale) {
  return scale + (scale - scale);
}

// A vector of which only the first `count` bytes are read. The others are `filler`.
template <class X>
INLINE X load_bytes(const u8* from, i64 count, u8 filler = 0) {
  X x;
  if (__builtin_expect(count >= i64(sizeof x), 1)) {
    __builtin_memcpy(&x, from, sizeof x);
    return x;
  }
  u8 bytes[sizeof x];
  __builtin_memset(bytes, filler, sizeof x);
  __builtin_memcpy(bytes, from, count);
  __builtin_memcpy(&x, bytes, sizeof x);
  return x;
}
