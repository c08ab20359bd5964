// GEMV: a few rows times a plain matrix, as in decoding. The matrix is read once, in order, so memory sets the speed.
#include "output.h"

namespace {

constexpr i64 kMaxTaskColumns = 4096;   // columns in a task
constexpr i64 kPrefetchDistance = 768;  // bytes

// Each row of `weights` gives a column of the result. `Streams` of them, `apart` rows apart, are read side by side.
template <int Rows, int Streams, class T>
void dot_rows(Block a, const T* weights, i64 stride, i64 apart, i64 k, float* to) {
  Vector acc[Streams][Rows];
  UNROLLED for (int s = 0; s < Streams; ++s) UNROLLED for (int row = 0; row < Rows; ++row) acc[s][row] = Vector{};
  auto step = [&](i64 at, auto used) {
    UNROLLED for (int s = 0; s < Streams; ++s) {
      const Vector weight = load<kLanes>(weights + s * apart * stride + at, used);
      UNROLLED for (int row = 0; row < Rows; ++row) acc[s][row] += get(a.from(row, 0).data + at) * weight;
    }
  };
  constexpr i64 line = 64 / sizeof(T);
  i64 at = 0;
  for (; at + line <= k; at += line) {
    UNROLLED for (int s = 0; s < Streams; ++s)
        __builtin_prefetch((const char*)(weights + s * apart * stride + at) + kPrefetchDistance);
    UNROLLED for (int lane = 0; lane < line; lane += kLanes) step(at + lane, Constant<kLanes>{});
  }
  each_vector(k - at, [&](i64 rest, auto used) { step(at + rest, used); });
  UNROLLED for (int s = 0; s < Streams; ++s) UNROLLED for (int row = 0; row < Rows; ++row) {
    to[row * padded_stride(kMaxTaskColumns) + s * apart] = sum_of_lanes(acc[s][row]);
  }
}

template <int Rows, class T>
void by_dot_products(Block a, const T* weights, i64 stride, i64 columns, i64 k, float* to) {
  constexpr int streams = Rows < 3 || kLanes == 16 ? 4 : 3;
  const i64 apart = columns / streams;
  for (i64 column = 0; column < apart; ++column)
    dot_rows<Rows, streams>(a, weights + column * stride, stride, apart, k, to + column);
  for (i64 column = apart * streams; column < columns; ++column)
    dot_rows<Rows, 1>(a, weights + column * stride, stride, 0, k, to + column);
}

// Adds multiples of `Streams` rows of `weights` to the result.
template <int Rows, int Streams, class T>
void add_rows(Block a, const T* weights, i64 stride, i64 columns, float* to) {
  each_vector(columns, [&](i64 at, auto used) {
    Vector acc[Rows] = {};
    UNROLLED for (int s = 0; s < Streams; ++s) {
      const Vector weight = load<kLanes>(weights + s * stride + at, used);
      if (at * sizeof(T) % 64 == 0) __builtin_prefetch(weights + (s + Streams) * stride + at, 0, 2);
      UNROLLED for (int row = 0; row < Rows; ++row) acc[row] += broadcast(*a.from(row, s).data) * weight;
    }
    UNROLLED for (int row = 0; row < Rows; ++row) {
      float* place = to + row * padded_stride(kMaxTaskColumns) + at;
      put(place, get(place) + acc[row]);
    }
  });
}

template <int Rows, class T>
void by_scaled_rows(Block a, const T* weights, i64 stride, i64 columns, i64 k, float* to) {
  for (int row = 0; row < Rows; ++row) fill_row(to + row * padded_stride(kMaxTaskColumns), columns, 0);
  i64 at = 0;
  for (; at + 4 <= k; at += 4) add_rows<Rows, 4>(a.from(0, at), weights + at * stride, stride, columns, to);
  for (; at < k; ++at) add_rows<Rows, 1>(a.from(0, at), weights + at * stride, stride, columns, to);
}

static_assert(kMaxGemvRows * (kMaxTaskColumns + kMaxGemvK + 4 * kLine) <= kWorkspaceFloats);

}  // namespace

TEMPLATE(gemv) {
  Gemm& job = *reinterpret_cast<Gemm*>(arguments);
  const Operand &a = job.a, &b = job.b;
  const i64 unit = round_up(kLine, job.output.unit), stride = padded_stride(job.k);
  const i64 least = ceildiv(ceildiv(job.n, unit), kMaxTaskColumns / unit);
  // Rows of weights are cut no shorter than they must be, and otherwise tasks are small enough to even out.
  const i64 wanted = b.k_in_rows ? 1 : min(job.n * job.k / (count << 16), 16);
  const i64 blocks = ceildiv(round_up(max(least * job.batches, wanted * count), count), max(job.batches, 1));
  float *acc = workspace_of(job, thread), *stage = acc + kMaxGemvRows * padded_stride(kMaxTaskColumns);
  Writer writer(job.output);
  each_task(job, blocks * job.batches, thread, count, [&](i64 task) {
    const i64 batch = task / blocks;
    const Range columns = piece(job.n, task % blocks, blocks, unit);
    if (columns.count == 0) return;
    typed(a.data, a.type, [&](auto* data) {
      for (i64 row = 0; row < job.m; ++row)
        copy_row(data + batch * a.batch_stride + row * a.image_stride, job.k, stage + row * stride);
    });
    typed(b.data, b.type, [&](auto* data) {
      with_constant<kMaxGemvRows>(job.m, [&](auto rows) {
        auto* weights = data + batch * b.batch_stride + columns.first * (b.k_in_rows ? 1 : b.image_stride);
        if (b.k_in_rows)
          by_scaled_rows<rows>({stage, stride}, weights, b.image_stride, columns.count, job.k, acc);
        else
          by_dot_products<rows>({stage, stride}, weights, b.image_stride, columns.count, job.k, acc);
      });
    });
    writer.write({acc, padded_stride(kMaxTaskColumns)}, batch, 0, 0, job.m, columns.first, columns.count);
  });
}
