// The operands of a GEMM. One description covers matrices, an image as im2col sees it, and a convolution's weights.
#pragma once

#include "transpose.h"

// Along one axis of an image, tap t of pixel p lies at p * step + t * dilation + origin. Outside `size` it reads zero.
struct Axis {
  i64 pixels, taps, step, dilation, origin, size, stride;

  bool holds(i64 position) const { return u64(position) < u64(size); }
};

// A row of a matrix as (image, y, x), in row-major order.
struct Pixel {
  Pixel(i64 row, i64 height, i64 width) : image(row), height(height), width(width) {
    if (row < width)
      x = row, image = 0;
    else if (height * width != 1)
      x = row % width, y = row / width % height, image = row / width / height;
  }
  void advance(i64 by = 1) {  // at most to the end of the line
    if ((x += by) == width && (x = 0, ++y == height)) y = 0, ++image;
  }
  i64 image, y = 0, x = 0, height, width;
};

// A matrix with a row for each pixel, and a column for each (segment of channels, y tap, x tap, channel within the
// segment). A plain matrix has one pixel to an image, and one tap.
struct Operand {
  const void* data;
  ElementType type;
  i64 k_in_rows;  // whether a product sums over its rows, and not its columns
  i64 batch_stride, image_stride, channel_stride, segment;
  Axis y, x;

  i64 taps() const { return y.taps * x.taps; }
  bool is_plain() const {
    return y.size * x.size == 1 && taps() == 1 && y.pixels * x.pixels == 1 && !(y.origin | x.origin);
  }
  i64 element_bytes() const { return type == kFloat32 ? 4 : 2; }
};

constexpr i64 kMaxColumns = 640;  // that are read at once

// Reads blocks of an operand as float32, within a range of columns.
class Reader {
 public:
  Reader(const Operand& operand, i64 batch, Caller* prologue = nullptr)
      : operand_(operand), prologue_(prologue), start_(batch * operand.batch_stride) {}

  void select(i64 first_column, i64 columns);

  // In place if the operand allows that, and otherwise copied to `stage`.
  Block rows(i64 first, i64 count, float* stage) const;

  // For any block of a plain matrix. Images are read in order, which the hardware foresees.
  Prefetcher prefetcher(i64 first_row, i64 rows, i64 first_column, i64 columns, i64 calls) const;

 private:
  struct Run {  // of channels, at one tap
    i64 offset;
    int y, x, length;
    int neighbours;  // runs like this one, each an element further on, from this one on
  };
  template <class T>
  void im2col(const T* data, i64 first, i64 count, float* stage, i64 stride) const;
  template <class T>
  void copy_weights(const T* data, i64 count, float* stage, i64 stride) const;

  const Operand& operand_;
  Caller* prologue_;
  i64 start_, columns_ = 0, run_count_ = 0;
  Run runs_[kMaxColumns];
};
