// Reads the operands of a GEMM in blocks: matrices, an image as im2col sees it, and a convolution's weights.
#pragma once

#include "job.h"
#include "prefetch.h"

// Whether a position along the axis lies within the image, and not in its padding.
INLINE bool holds(const Axis& axis, i64 position) { return u64(position) < u64(axis.size); }

constexpr bool is_integer(ElementType type) { return type == kInt8 || type == kInt4; }

INLINE i64 tap_count(const Operand& operand) { return operand.y.taps * operand.x.taps; }

// Whether the operand is an ordinary matrix: one pixel to an image, and one tap.
INLINE bool is_plain(const Operand& operand) {
  const Axis &y = operand.y, &x = operand.x;
  return y.size * x.size == 1 && tap_count(operand) == 1 && y.pixels * x.pixels == 1 && !(y.origin | x.origin);
}

// Like `typed`, for an operand of floats in memory.
template <class Body>
INLINE void typed(const Operand& operand, Body body) {
  if (operand.type == kRounded) return body(static_cast<const rounded_float*>(operand.data));
  typed(operand.data, operand.type, body);
}

// A row of a matrix as (image, y, x), in row-major order.
struct Pixel {
  Pixel(i64 row, i64 height, i64 width) : image(row), height(height), width(width) {
    if (row < width) {
      x = row;
      image = 0;
    } else if (height * width != 1) {
      x = row % width;
      y = row / width % height;
      image = row / width / height;
    }
  }

  // Moves on by some pixels, at most to the end of the line.
  void advance(i64 by = 1) {
    x += by;
    if (x != width) return;
    x = 0;
    if (++y != height) return;
    y = 0;
    ++image;
  }

  i64 image, y = 0, x = 0, height, width;
};

struct Staging;

// Reads blocks of an operand as float32, within a range of columns. One of integers is read as its `Staging` says.
//
// With a `paired_k`, which is the length of k, it reads pairs of bfloat16 instead (pairs.h), and counts k in those.
class Reader {
 public:
  Reader(const Operand& operand, i64 batch, Caller* prologue = nullptr, const Staging* staging = nullptr,
         i64 paired_k = 0)
      : operand_(operand),
        prologue_(prologue),
        staging_(staging),
        paired_k_(paired_k),
        batch_(batch),
        start_(batch * operand.batch_stride) {}

  const Operand& operand() const { return operand_; }

  // Sets the range of columns, of at most kMaxColumns.
  void select(i64 first_column, i64 columns);

  // Whether `rows` copies nothing, for the selected columns.
  bool is_in_place() const { return !paired_k_ && needs_no_stage(); }

  // Some rows of the selected columns: in place if the operand allows that, and otherwise copied to `stage`.
  Block rows(i64 first, i64 count, float* stage) const;

  // A prefetcher for a block. An image gets an empty one: it is read in order, which the hardware foresees.
  Prefetcher prefetcher(i64 first_row, i64 rows, i64 first_column, i64 columns, i64 calls) const;

 private:
  struct Run {  // of channels, at one tap
    i64 offset;
    int y, x, length;
    int neighbours;  // runs like this one, each an element further on, from this one on
  };
  Range in_elements(Range range, bool is_k) const;
  bool is_matrix() const { return operand_.channel_stride == 1 && run_count_ == 1 && is_plain(operand_); }
  bool needs_no_stage() const { return operand_.type == kFloat32 && !staging_ && is_matrix(); }
  Block unpaired_rows(i64 first, i64 count, float* stage) const;
  template <class T>
  void im2col(const T* data, i64 first, i64 count, float* stage, i64 stride) const;
  template <class T>
  void copy_weights(const T* data, i64 count, float* stage, i64 stride) const;

  const Operand& operand_;
  Caller* prologue_;
  const Staging* staging_;
  i64 paired_k_, batch_, start_, first_column_ = 0, columns_ = 0, run_count_ = 0;
  Run runs_[2 * kMaxColumns];
};
