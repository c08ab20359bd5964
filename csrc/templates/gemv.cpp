// GEMV: a few rows times a plain matrix, as in decoding. The matrix is read once, in order, so memory sets the speed.
//
// A core reads fastest from several places at once, since the hardware prefetches each of those streams on its own.
#include "gemv.h"

#include "output.h"
#include "streaming.h"

namespace {

constexpr i64 kAccStride = GemvOperands::kAccStride;
constexpr i64 kMinStreamedSide = 128;   // of a matrix that is taken from the GEMM
constexpr i64 kPrefetchDistance = 256;  // bytes. Any further, and it upsets the hardware's own prefetching.

// Rows of weights that are read side by side, and the place that is prefetched in the first of them.
template <class T>
struct Streams {
  const T* first;
  i64 apart;  // elements
  const char* ahead;
  i64 pace;  // bytes that `ahead` moves for each pair
};

// Each stream gives a column of the result, `columns_apart` from the one before.
template <int Rows, int Count, class T>
INLINE void dot_rows(Block a, Streams<T>& streams, i64 k, float* to, i64 columns_apart) {
  Vector acc[Rows][Count];
  UNROLLED for (int row = 0; row < Rows; ++row) UNROLLED for (Vector& sum : acc[row]) sum = Vector{};
  each_pair(k, [&](i64 at, auto used) __attribute__((always_inline)) {
    UNROLLED for (int s = 0; s < Count; ++s) {
      UNROLLED for (u64 line = 0; line < kPairLanes * sizeof(T); line += 64)
          __builtin_prefetch(streams.ahead + s * streams.apart * sizeof(T) + line);
      const Pair pair = load_pair(streams.first + s * streams.apart + at, used);
      UNROLLED for (int row = 0; row < Rows; ++row) acc[row][s] += get(a.from(row, at).data) * pair.first;
      UNROLLED for (int row = 0; row < Rows; ++row) acc[row][s] += get(a.from(row, at + kLanes).data) * pair.second;
      if constexpr (Rows > 1 && kLanes < 16) asm("" ::: "memory");  // holding `a` in registers would spill the sums
    }
    streams.ahead += streams.pace;
  });
  UNROLLED for (int row = 0; row < Rows; ++row) UNROLLED for (int s = 0; s < Count; ++s) {
    to[row * kAccStride + s * columns_apart] = sum_of_lanes(acc[row][s]);
  }
}

// With several tiles of rows, the weights stay in the cache for all of them, while the next ones are prefetched.
template <int TileRows, int Count, class T>
__attribute__((noinline)) void dot_columns(Block a, i64 rows, const T* weights, i64 stride, i64 apart, i64 k,
                                           float* to) {
  const i64 tiles = ceildiv(rows, TileRows), pace = ceildiv(kPairLanes * sizeof(T), tiles);
  const i64 distance = tiles == 1 ? kPrefetchDistance : stride * sizeof(T);
  for (i64 column = 0; column < apart; ++column) {
    const T* first = weights + column * stride;
    Streams<T> streams{first, apart * stride, reinterpret_cast<const char*>(first) + distance, pace};
    each_tile<TileRows>(rows, [&](i64 row, auto tile) __attribute__((always_inline)) {
      dot_rows<tile, Count>(a.from(row, 0), streams, k, to + row * kAccStride + column, apart);
    });
  }
}

template <class T>
void by_dot_products(Block a, i64 rows, const T* weights, i64 stride, i64 columns, i64 k, float* to) {
  auto in_streams = [&](auto tile_rows, auto count) {
    const i64 apart = columns / count, done = apart * count;
    dot_columns<tile_rows, count>(a, rows, weights, stride, apart, k, to);
    dot_columns<2, 1>(a, rows, weights + done * stride, stride, columns - done, k, to + done);
  };
  if constexpr (kLanes == 16)
    in_streams(Constant<4>{}, Constant<6>{});
  else if (rows <= 2)  // these tiles have twelve accumulators
    in_streams(Constant<2>{}, Constant<6>{});
  else if (ceildiv(rows, 3) == ceildiv(rows, 4))
    in_streams(Constant<3>{}, Constant<4>{});
  else
    in_streams(Constant<4>{}, Constant<3>{});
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
      float* place = to + row * kAccStride + at;
      put(place, get(place) + acc[row]);
    }
  });
}

template <class T>
void by_scaled_rows(Block a, i64 rows, const T* weights, i64 stride, i64 columns, i64 k, float* to) {
  for (i64 row = 0; row < rows; ++row) fill_row(to + row * kAccStride, columns, 0);
  auto add = [&](i64 at, auto count) {
    each_tile<4>(rows, [&](i64 row, auto tile) {
      add_rows<tile, count>(a.from(row, at), weights + at * stride, stride, columns, to + row * kAccStride);
    });
  };
  i64 at = 0;
  for (; at + 4 <= k; at += 4) add(at, Constant<4>{});
  for (; at < k; ++at) add(at, Constant<1>{});
}

i64 stage_stride(const Gemm& job) { return padded_stride(round_up(job.k, kPairLanes)); }

static_assert(kMaxGemvRows * (kAccStride + kMaxGemvK + 4 * kLine) <= kWorkspaceFloats);

}  // namespace

bool suits_gemv(const Gemm& job) {
  const GemvOperands operands(job);
  auto is_matrix = [](const Operand& x) { return is_plain(x) && x.channel_stride == 1; };
  const ElementType type = operands.activations.type;
  const bool are_floats = type == operands.weights.type && (type == kFloat32 || type == kBfloat16 || type == kFloat16);
  const bool gains_from_tiles = !operands.weights.k_in_rows && job.microkernel == kFloat32Row;
  return operands.rows > 0 && operands.rows <= (gains_from_tiles ? kMaxStreamedRows : kMaxGemvRows) &&
         min(operands.columns, job.k) >= kMinStreamedSide && are_floats && !job.prepacked && job.split_k == 1 &&
         is_matrix(operands.activations) && is_matrix(operands.weights) && !operands.activations.k_in_rows &&
         operands.rows * (kAccStride + stage_stride(job)) <= kWorkspaceFloats;
}

void run_gemv(Gemm& job, i64 thread, i64 count) {
  const GemvOperands operands(job);
  const Operand &a = operands.activations, &b = operands.weights;
  const i64 rows = operands.rows, n = operands.columns, unit = round_up(kLine, job.output.unit);
  const i64 blocks = operands.blocks(job, unit, count), stride = stage_stride(job);
  float *acc = workspace_of(job, thread), *stage = acc + rows * kAccStride;
  Writer writer(job.output);
  i64 staged_batch = -1;
  typed(b.data, b.type, [&]<class T>(const T* data) {
    each_task(job, blocks * job.batches, thread, count, [&](i64 task) {
      const i64 batch = task / blocks;
      const Range columns = piece(n, task % blocks, blocks, unit);
      if (columns.count == 0) return;
      for (i64 row = 0; row < rows && batch != staged_batch; ++row) {
        const T* from = static_cast<const T*>(a.data) + batch * a.batch_stride + row * a.image_stride;
        float* to = stage + row * stride;
        b.k_in_rows ? copy_row(from, job.k, to) : stage_pairs(from, job.k, to);
      }
      staged_batch = batch;
      const T* weights = data + batch * b.batch_stride + columns.first * (b.k_in_rows ? 1 : b.image_stride);
      const auto multiply = b.k_in_rows ? by_scaled_rows<T> : by_dot_products<T>;
      multiply({stage, stride}, rows, weights, b.image_stride, columns.count, job.k, acc);
      writer.write({acc, kAccStride}, batch, 0, 0, rows, columns.first, columns.count);
    });
  });
}

TEMPLATE(gemv) { run_gemv(*reinterpret_cast<Gemm*>(arguments), thread, count); }
