// Where the sums of a product go: into a matrix, through a generated epilogue while they are in the cache, or both.
#pragma once

#include "operand.h"

// It stands last among a template's arguments, and the epilogue's own follow it.
struct Output {
  // Pixel (image, y, x) is row `first_row + image * image_rows + y * y_rows + x * x_rows` of the matrix.
  i64 first_row, height, width, image_rows, y_rows, x_rows;
  i64 batch_rows, batch_columns, part_rows;
  i64 columns;
  float* matrix;
  i64 unit;  // tiles begin and end at multiples of so many columns
  void (*epilogue)(const i64* arguments, i64 thread, i64 count);
  i64 argument_count;
};

constexpr int kMostEpilogueArguments = 128;

class Writer {
 public:
  explicit Writer(const Output& output) : output_(output) {
    __builtin_memcpy(arguments_, &output + 1, output.argument_count * sizeof(i64));
  }

  void write(Block tile, i64 batch, i64 part, i64 first_row, i64 rows, i64 first_column, i64 columns) {
    const Output& to = output_;
    first_column += batch * to.batch_columns;
    Pixel pixel(first_row, to.height, to.width);
    for (i64 done = 0, count; done < rows; done += count, pixel.advance(count)) {
      count = min(rows - done, to.width - pixel.x);
      const i64 row = to.first_row + batch * to.batch_rows + part * to.part_rows + pixel.image * to.image_rows +
                      pixel.y * to.y_rows + pixel.x * to.x_rows;
      const float* sums = tile.data + done * tile.stride;
      for (i64 at = 0; to.matrix && at < count; ++at) {
        float* target = to.matrix + (row + at * to.x_rows) * to.columns + first_column;
        const float* source = sums + at * tile.stride;
        each_vector(columns,
                    [&](i64 column, auto used) { store(target + column, load<kLanes>(source + column, used), used); });
      }
      if (!to.epilogue) continue;
      const i64 place[] = {i64(sums), tile.stride, row, to.x_rows, count, first_column / to.unit, columns / to.unit};
      __builtin_memcpy(arguments_ + 1, place, sizeof place);  // the first is the address of the fault flag
      to.epilogue(arguments_, 0, 1);
    }
  }

 private:
  const Output& output_;
  i64 arguments_[kMostEpilogueArguments];
};
