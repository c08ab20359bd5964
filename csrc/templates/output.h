// Where the accumulators of a GEMM go: into a matrix, through a generated epilogue while they are in the cache, or
// both.
#pragma once

#include "operand.h"

// Prefetches the streams of a tile while that is computed. The epilogue would otherwise wait for each of their lines.
struct TilePrefetcher {
  Prefetcher stored, loaded;

  template <class... List>
  void advance(List&... prefetches) {
    stored.advance(prefetches...);
    loaded.advance(prefetches...);
  }
};

// One thread's writes of tiles to an `Output`.
class Writer {
 public:
  explicit Writer(const Output& output) : output_(output), epilogue_(output.epilogue) {}

  // It is empty for a tile whose rows are not evenly spaced.
  TilePrefetcher prefetcher(i64 batch, i64 split, Range rows, Range columns, i64 calls) const {
    const Output& to = output_;
    if (rows.first + rows.count > to.width) return {};
    const i64 row = to.first_row + batch * to.batch_rows + split * to.split_rows + rows.first * to.x_rows;
    const i64 column = batch * to.batch_columns + columns.first;
    auto through = [&](const Stream& stream) {
      if (!stream.data) return Prefetcher();
      const char* start =
          static_cast<const char*>(stream.data) + row * stream.row_bytes + column * stream.element_bytes;
      return Prefetcher(start, rows.count, columns.count * stream.element_bytes, to.x_rows * stream.row_bytes, calls);
    };
    return {through(to.stored), through(to.loaded)};
  }

  void write(Block tile, i64 batch, i64 split, i64 first_row, i64 rows, i64 first_column, i64 columns) {
    const Output& to = output_;
    first_column += batch * to.batch_columns;
    Pixel pixel(first_row, to.height, to.width);
    for (i64 done = 0; done < rows;) {
      const i64 count = min(rows - done, to.width - pixel.x);
      const i64 row = to.first_row + batch * to.batch_rows + split * to.split_rows + pixel.image * to.image_rows +
                      pixel.y * to.y_rows + pixel.x * to.x_rows;
      const float* acc = tile.data + done * tile.stride;
      for (i64 at = 0; to.matrix && at < count; ++at) {
        float* target = to.matrix + (row + at * to.x_rows) * to.columns + first_column;
        const float* source = acc + at * tile.stride;
        each_vector(columns,
                    [&](i64 column, auto used) { store(target + column, load<kLanes>(source + column, used), used); });
      }
      if (to.epilogue.kernel)
        epilogue_(acc, tile.stride, {row, count}, to.x_rows, {first_column / to.unit, columns / to.unit});
      done += count;
      pixel.advance(count);
    }
  }

 private:
  const Output& output_;
  Caller epilogue_;
};
