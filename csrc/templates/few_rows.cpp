// A few rows times a plain matrix, as in decoding. The matrix is read once, in order, so memory sets the speed.
#include "product.h"

namespace {

constexpr int kMostRows = 4;
constexpr i64 kWidest = 4096;  // columns in a task
constexpr i64 kAhead = 768;    // bytes

// Each row of `weights` gives a column of the result. `Streams` of them, `apart` rows apart, are read side by side.
template <int Rows, int Streams, class T>
void dot_rows(Block left, const T* weights, i64 stride, i64 apart, i64 depth, float* to) {
  Vector sums[Streams][Rows];
  UNROLLED for (int s = 0; s < Streams; ++s) UNROLLED for (int row = 0; row < Rows; ++row) sums[s][row] = Vector{};
  auto step = [&](i64 at, auto used) {
    UNROLLED for (int s = 0; s < Streams; ++s) {
      const Vector b = load<kLanes>(weights + s * apart * stride + at, used);
      UNROLLED for (int row = 0; row < Rows; ++row) sums[s][row] += get(left.from(row, 0).data + at) * b;
    }
  };
  constexpr i64 line = 64 / sizeof(T);
  i64 at = 0;
  for (; at + line <= depth; at += line) {
    UNROLLED for (int s = 0; s < Streams; ++s)
        __builtin_prefetch((const char*)(weights + s * apart * stride + at) + kAhead);
    UNROLLED for (int lane = 0; lane < line; lane += kLanes) step(at + lane, Constant<kLanes>{});
  }
  each_vector(depth - at, [&](i64 rest, auto used) { step(at + rest, used); });
  UNROLLED for (int s = 0; s < Streams; ++s) UNROLLED for (int row = 0; row < Rows; ++row) {
    to[row * padded_stride(kWidest) + s * apart] = sum_of_lanes(sums[s][row]);
  }
}

template <int Rows, class T>
void by_dot_products(Block left, const T* weights, i64 stride, i64 columns, i64 depth, float* to) {
  constexpr int streams = Rows < 3 || kLanes == 16 ? 4 : 3;
  const i64 apart = columns / streams;
  for (i64 column = 0; column < apart; ++column)
    dot_rows<Rows, streams>(left, weights + column * stride, stride, apart, depth, to + column);
  for (i64 column = apart * streams; column < columns; ++column)
    dot_rows<Rows, 1>(left, weights + column * stride, stride, 0, depth, to + column);
}

// Adds multiples of `Streams` rows of `weights` to the result.
template <int Rows, int Streams, class T>
void add_rows(Block left, const T* weights, i64 stride, i64 columns, float* to) {
  each_vector(columns, [&](i64 at, auto used) {
    Vector sums[Rows] = {};
    UNROLLED for (int s = 0; s < Streams; ++s) {
      const Vector b = load<kLanes>(weights + s * stride + at, used);
      if (at * sizeof(T) % 64 == 0) __builtin_prefetch(weights + (s + Streams) * stride + at, 0, 2);
      UNROLLED for (int row = 0; row < Rows; ++row) sums[row] += spread(*left.from(row, s).data) * b;
    }
    UNROLLED for (int row = 0; row < Rows; ++row) {
      float* place = to + row * padded_stride(kWidest) + at;
      put(place, get(place) + sums[row]);
    }
  });
}

template <int Rows, class T>
void by_scaled_rows(Block left, const T* weights, i64 stride, i64 columns, i64 depth, float* to) {
  for (int row = 0; row < Rows; ++row) fill_row(to + row * padded_stride(kWidest), columns, 0);
  i64 at = 0;
  for (; at + 4 <= depth; at += 4) add_rows<Rows, 4>(left.from(0, at), weights + at * stride, stride, columns, to);
  for (; at < depth; ++at) add_rows<Rows, 1>(left.from(0, at), weights + at * stride, stride, columns, to);
}

}  // namespace

TEMPLATE(few_rows) {
  Product& product = *reinterpret_cast<Product*>(arguments);
  const Operand &left = product.left, &right = product.right;
  const i64 unit = round_up(kLine, product.output.unit), stride = padded_stride(product.depth);
  const i64 least = ceildiv(ceildiv(product.columns, unit), kWidest / unit);
  // Rows of weights are cut no shorter than they must be, and otherwise tasks are small enough to even out.
  const i64 wanted = right.depth_in_rows ? 1 : min(product.columns * product.depth / (count << 16), 16);
  const i64 blocks = ceildiv(round_up(max(least * product.batches, wanted * count), count), max(product.batches, 1));
  float *sums = product.workspace(thread), *stage = sums + kMostRows * padded_stride(kWidest);
  Writer writer(product.output);
  product.each_task(blocks * product.batches, thread, count, [&](i64 task) {
    const i64 batch = task / blocks;
    const Range columns = piece(product.columns, task % blocks, blocks, unit);
    if (columns.count == 0) return;
    typed(left.data, left.type, [&](auto* data) {
      for (i64 row = 0; row < product.rows; ++row)
        copy_row(data + batch * left.batch_stride + row * left.image_stride, product.depth, stage + row * stride);
    });
    typed(right.data, right.type, [&](auto* data) {
      with_constant<kMostRows>(product.rows, [&](auto rows) {
        auto* weights =
            data + batch * right.batch_stride + columns.first * (right.depth_in_rows ? 1 : right.image_stride);
        if (right.depth_in_rows)
          by_scaled_rows<rows>({stage, stride}, weights, right.image_stride, columns.count, product.depth, sums);
        else
          by_dot_products<rows>({stage, stride}, weights, right.image_stride, columns.count, product.depth, sums);
      });
    });
    writer.write({sums, padded_stride(kWidest)}, batch, 0, 0, product.rows, columns.first, columns.count);
  });
}
