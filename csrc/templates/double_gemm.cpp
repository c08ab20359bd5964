// GEMM in float64. As in gemm.cpp, a block of B is packed into panels, and strips of A pass by it.
#include "plain_tile.h"
#include "prefetch.h"

namespace {

constexpr int kWidth = kLanesOf<double>;
constexpr int kMr = 6, kVectors = kLanes == 16 ? 4 : 2, kNr = kVectors * kWidth;
constexpr i64 kMaxKc = 256, kMaxNc = 128, kMaxMc = 768;
constexpr i64 kChunk = 48;  // rows that go to the output together
constexpr i64 kStageStride = kChunk + 8, kAccStride = kMaxNc + 8;
static_assert(2 * (kMaxKc * (kMaxNc + kStageStride) + kMaxMc * kAccStride) <= kWorkspaceFloats);

// One thread's blocks of the result.
class Worker {
 public:
  Worker(const DoubleGemm& job, i64 thread)
      : job_(job),
        epilogue_(job.output.epilogue),
        panels_(reinterpret_cast<double*>(workspace_of(job, thread))),
        stage_(panels_ + kMaxKc * kMaxNc),
        acc_(stage_ + kMaxKc * kStageStride) {}

  void compute(i64 batch, i64 split, Range rows, Range columns) {
    const Range whole = piece(job_.k, split, job_.split_k, 1);
    const i64 blocks = max(ceildiv(whole.count, kMaxKc), 1);
    for (i64 block = 0; block < blocks; ++block) {
      Range k = piece(whole.count, block, blocks, 1);
      k.first += whole.first;
      pack(at(job_.b, batch, columns.first, k.first), columns.count, k.count);
      for (i64 done = 0; done < rows.count; done += kChunk) {
        const Range chunk{rows.first + done, min(kChunk, rows.count - done)};
        double* acc = acc_ + (blocks > 1 ? done * kAccStride : 0);
        const i64 first_row = (split * job_.batches + batch) * job_.m + chunk.first;
        multiply(strips(batch, chunk, k), {first_row, chunk.count}, columns, k.count, acc, block > 0);
        if (block == blocks - 1) write(acc, first_row, chunk.count, columns);
      }
    }
  }

 private:
  static Scalars<double> at(const StridedMatrix& x, i64 batch, i64 row, i64 k) {
    return {static_cast<const double*>(x.data) + batch * x.batch_stride + row * x.stride + k * x.step, x.stride,
            x.step};
  }

  void pack(Scalars<double> b, i64 columns, i64 k) {
    if (b.data == packed_ && columns == packed_columns_ && k == packed_k_) return;
    packed_ = b.data, packed_columns_ = columns, packed_k_ = k;
    for (i64 column = 0; column < columns; column += kWidth) {
      const double* from = b.data + column * b.stride;
      double* to = panels_ + column / kNr * kNr * k + column % kNr;
      auto copy = [&](auto used) {
        for (i64 at = 0; at < k; ++at, from += b.step, to += kNr)
          store(to,
                b.stride == 1 ? load<kWidth>(from, used)
                              : gather<kWidth>(from, used, [&](int lane) { return lane * b.stride; }),
                kWidth);
      };
      column + kWidth <= columns ? copy(Constant<kWidth>{}) : copy(int(columns - column));
    }
  }

  // Rows of A: where they lie, or copied if each step along k would take a new cache line.
  Scalars<double> strips(i64 batch, Range rows, Range k) const {
    const Scalars<double> a = at(job_.a, batch, rows.first, k.first);
    if (a.step == 1 || a.stride != 1) return a;
    for (i64 at = 0; at < k.count; ++at) copy_exactly(a.data + at * a.step, rows.count, stage_ + at * kStageStride);
    return {stage_, 1, kStageStride};
  }

  // How many of these columns go straight to the matrix: those in tiles of whole vectors, unless an epilogue follows.
  i64 direct_columns(Range columns) const {
    if (!job_.output.matrix || job_.output.epilogue.kernel) return 0;
    return columns.count % kWidth ? columns.count / kNr * kNr : columns.count;
  }

  double* result_at(i64 row, i64 column) const {
    return reinterpret_cast<double*>(job_.output.matrix) + row * job_.output.columns + column;
  }

  void multiply(Scalars<double> a, Range rows, Range columns, i64 k, double* acc, bool adds) const {
    const i64 direct = direct_columns(columns), stride = job_.output.columns;
    for (i64 row = 0; row < rows.count; row += kMr)
      for (i64 column = 0; column < columns.count; column += kNr)
        with_constant<kMr>(rows.count - row, [&](auto tile_rows) {
          with_constant<kVectors>(ceildiv(columns.count - column, kWidth), [&](auto vectors) {
            double* result = job_.output.matrix ? result_at(rows.first + row, columns.first + column) : nullptr;
            if (result) Prefetcher(result, tile_rows, 8 * vectors * kWidth, 8 * stride, 1).advance();
            const double* ahead = a.data + (row + kMr + column / kNr * 2 % kMr) * a.stride;
            tile<tile_rows, vectors>({a.data + row * a.stride, a.stride, a.step}, ahead, panels_ + column * k, k,
                                     column < direct ? result : acc + row * kAccStride + column,
                                     column < direct ? stride : kAccStride, adds);
          });
        });
  }

  // It prefetches two rows of the next strip, from `ahead`.
  template <int Rows, int Vectors>
  __attribute__((noinline)) static void tile(Scalars<double> a, const double* ahead, const double* panel, i64 k,
                                             double* to, i64 to_stride, bool adds) {
    auto b_row = [=](i64 at) {
      __builtin_prefetch(ahead + at), __builtin_prefetch(ahead + a.stride + at);
      return panel + at * kNr;
    };
    plain_tile<Rows, Vectors>(a, b_row, Constant<kWidth>{}, k, to, to_stride, adds);
  }

  void write(const double* acc, i64 first_row, i64 rows, Range columns) {
    const Output& to = job_.output;
    const i64 done = direct_columns(columns);
    for (i64 row = 0; to.matrix && done < columns.count && row < rows; ++row)
      copy_exactly(acc + row * kAccStride + done, columns.count - done,
                   result_at(first_row + row, columns.first + done));
    if (to.epilogue.kernel)
      epilogue_(reinterpret_cast<const float*>(acc), kAccStride, {first_row, rows}, 1,
                {columns.first / to.unit, columns.count / to.unit});
  }

  const DoubleGemm& job_;
  Caller epilogue_;
  double *const panels_, *const stage_, *const acc_;
  const double* packed_ = nullptr;  // the block of B that the panels hold
  i64 packed_columns_ = 0, packed_k_ = 0;
};

}  // namespace

TEMPLATE(double_gemm) {
  DoubleGemm& job = *reinterpret_cast<DoubleGemm*>(arguments);
  if (job.m <= 0 || job.n <= 0 || job.batches <= 0) return;
  const i64 column_blocks = ceildiv(job.n, kMaxNc), bands = job.batches * job.split_k * column_blocks;
  // More blocks of rows even out the threads, but each packs B anew unless all of k fits the panels.
  const i64 least = ceildiv(job.m, kMaxMc);
  const i64 wanted = job.k <= kMaxKc * job.split_k ? 4 * count : round_up(bands * least, count);
  const i64 row_blocks = max(least, min(ceildiv(wanted, bands), ceildiv(job.m, kChunk / 2)));
  Worker worker(job, thread);
  each_task(job, bands * row_blocks, thread, count, [&](i64 task) {
    const i64 band = task / row_blocks, copy = band / column_blocks;
    worker.compute(copy / job.split_k, copy % job.split_k, piece(job.m, task % row_blocks, row_blocks, kMr),
                   piece(job.n, band % column_blocks, column_blocks, max(kNr, kLanes)));
  });
}
