// GEMM, and convolution as implicit GEMM.
//
// A block of the right operand is packed into panels that stay in the second-level cache. Strips of the left one then
// pass by it, read where they lie, so the larger operand should be on the left. Threads share nothing but the tasks.
#include "gemm.h"

namespace {

constexpr i64 kPackedFloats = kLanes == 16 ? 1 << 17 : 1 << 16;  // half the second-level cache of such hosts
constexpr i64 kMaxKc = 384;
constexpr i64 kChunk = 48;  // rows that go to the output together
constexpr i64 kAccFloats = 3 << 17, kPanelsFloats = 1 << 20;
constexpr i64 kTasksPerThread = 12;

// How a product is cut up. Every thread works out the same.
struct Blocking {
  Blocking(const Gemm& job, i64 threads) {
    const Operand& a = job.a;
    const i64 patch = a.k_in_rows || a.taps() < 2 ? kLine : a.taps() * a.segment;
    const i64 split_length = max(ceildiv(job.k, job.split_k), 1), unit = job.output.unit;
    k_unit = patch <= kMaxColumns ? patch : kLine;
    for (column_unit = kNr; !job.transposed && column_unit % unit;) column_unit += kNr;
    for (row_unit = kMr; job.transposed && row_unit % unit;) row_unit += kMr;
    row_unit = row_unit > kChunk ? unit : row_unit;
    chunk = round_up(kChunk, row_unit);
    const i64 max_kc = max(min(kMaxKc, kPackedFloats / column_unit) / k_unit, 1) * k_unit;
    kc = round_up(ceildiv(split_length, ceildiv(split_length, max_kc)), k_unit);

    const i64 column_units = ceildiv(job.n, column_unit), row_units = ceildiv(job.m, row_unit);
    const i64 widest = max(min(kPackedFloats / kc, kMaxColumns) / column_unit, 1);
    const i64 copies = job.batches * job.split_k;
    column_blocks = ceildiv(column_units, widest);
    // Each thread packs the columns of its tasks, so they should have different ones unless there are many rows.
    const i64 apart = ceildiv(round_up(copies * column_blocks, threads), copies);
    if (!job.packed && job.m * column_blocks < 64 * kLanes * (apart - column_blocks) * threads)
      column_blocks = max(column_blocks, min(apart, job.n / 64));
    column_blocks = min(column_blocks, column_units);
    const i64 columns = ceildiv(column_units, column_blocks) * column_unit, bands = copies * column_blocks;
    keeps_panels = job.packed || round_up(split_length, kc) * columns <= kPanelsFloats;
    const i64 tallest = kc < split_length ? max(kAccFloats / padded_stride(columns) / row_unit, 1) : row_units;
    const i64 least = ceildiv(row_units, tallest);
    const i64 wanted = keeps_panels && threads > 1 ? kTasksPerThread * threads : round_up(bands * least, threads);
    row_blocks = max(least, min(ceildiv(wanted, bands), ceildiv(job.m, chunk)));
  }

  i64 kc, k_unit, row_unit, column_unit, chunk, row_blocks, column_blocks;
  bool keeps_panels;  // of all of k, for the next task with the same columns
};

// One block of the result.
class Task {
 public:
  Task(const Gemm& job, const Blocking& blocking, i64 index, float* workspace, Caller& prologue)
      : job_(job),
        blocking_(blocking),
        rows_(piece(job.m, index % blocking.row_blocks, blocking.row_blocks, blocking.row_unit)),
        columns_(piece(job.n, index / blocking.row_blocks % blocking.column_blocks, blocking.column_blocks,
                       blocking.column_unit)),
        split_(index / blocking.row_blocks / blocking.column_blocks % job.split_k),
        batch_(index / blocking.row_blocks / blocking.column_blocks / job.split_k),
        k_range_(piece(job.k, split_, job.split_k, blocking.k_unit)),
        a_(job.a, batch_, &prologue),
        b_(job.b, batch_, &prologue),
        acc_stride_(padded_stride(round_up(columns_.count, kLanes))),
        stage_(workspace),
        transposed_(stage_ + kStageFloats),
        acc_(transposed_ + kTransposedFloats),
        panels_(acc_ + kAccFloats) {}

  // `following` is the task whose columns this thread is likely to pack next, if there is one.
  void run(Writer& writer, bool has_panels, const Task* following) {
    const Range whole = k_range_;
    const i64 end = whole.first + whole.count, last_row = rows_.first + rows_.count;
    const i64 tiles = ceildiv(rows_.count, kMr) * ceildiv(columns_.count, kNr);
    i64 first = whole.first;
    do {
      const Range k_range = block_from(first);
      first += k_range.count;
      pack(k_range, has_panels);
      next_panels_ = first < end ? has_panels ? Prefetcher() : prefetcher(first, tiles)
                     : following ? following->prefetcher(following->k_range_.first, tiles)
                                 : Prefetcher();
      if (!job_.a.k_in_rows) a_.select(k_range.first, k_range.count);
      for (i64 row = rows_.first; row < last_row; row += blocking_.chunk) {
        const Range chunk{row, min(blocking_.chunk, last_row - row)};
        float* acc = acc_ + (whole.count > blocking_.kc ? (row - rows_.first) * acc_stride_ : 0);
        multiply_chunk(chunk, k_range, acc, k_range.first == whole.first ? kAssign : kAccumulate);
        if (first == end) write(writer, chunk, acc);
      }
    } while (first < end);
  }

 private:
  static constexpr i64 kStageFloats = kMaxKc * (kChunk + 3 * kLine) + kNr * (kMaxColumns + 3 * kLine);
  static constexpr i64 kTransposedFloats = kChunk * (kMaxColumns + 2 * kLine);

  Range block_from(i64 first) const { return {first, min(blocking_.kc, k_range_.first + k_range_.count - first)}; }

  const float* already_packed(i64 first) const {
    const float* start = static_cast<const float*>(job_.b.data) + batch_ * job_.b.batch_stride;
    return start + columns_.first * job_.k + first * kNr;
  }

  void pack(Range k_range, bool is_done) {
    if (job_.packed) {
      packed_ = already_packed(k_range.first), panel_floats_ = job_.k * kNr;
      return;
    }
    float* panels = panels_ + blocking_.keeps_panels * (k_range.first - k_range_.first) * round_up(columns_.count, kNr);
    packed_ = panels, panel_floats_ = k_range.count * kNr;
    if (is_done) return;
    if (job_.b.k_in_rows) {
      b_.select(columns_.first, columns_.count);
      for (i64 first = 0; first < k_range.count; first += 8) {
        const i64 count = min(8, k_range.count - first);
        const Block block = b_.rows(k_range.first + first, count, stage_);
        each_vector(columns_.count, [&](i64 column, auto used) {
          float* to = panels + column / kNr * panel_floats_ + first * kNr + column % kNr;
          for (i64 row = 0; row < count; ++row) {
            if (column % kLine == 0) __builtin_prefetch(block.from(row + 8, column).data);
            put(to + row * kNr, load<kLanes>(block.from(row, column).data, used));
          }
        });
      }
      return;
    }
    b_.select(k_range.first, k_range.count);
    for (i64 column = 0; column < columns_.count; column += kNr) {
      const i64 count = min(kNr, columns_.count - column);
      float* to = panels + column * k_range.count;
      if (count % kLanes) fill_row(to, panel_floats_, 0);  // what is left there may be subnormal, and so slow
      transpose(b_.rows(columns_.first + column, count, stage_), count, k_range.count, to, kNr);
    }
  }

  Prefetcher prefetcher(i64 first, i64 calls) const {
    const Range k_range = block_from(first);
    if (job_.packed)
      return {already_packed(first), ceildiv(columns_.count, kNr), k_range.count * kNr * 4, job_.k * kNr * 4, calls};
    if (job_.b.k_in_rows) return b_.prefetcher(k_range.first, k_range.count, columns_.first, columns_.count, calls);
    return b_.prefetcher(columns_.first, columns_.count, k_range.first, k_range.count, calls);
  }

  void multiply_chunk(Range chunk, Range k_range, float* acc, Update update) {
    const i64 panels = ceildiv(columns_.count, kNr), last_row = rows_.first + rows_.count;
    PrefetchList prefetches;
    const bool transposes_a = job_.a.k_in_rows;
    const i64 together = transposes_a ? kChunk : kMr;
    for (i64 done = 0; done < chunk.count; done += together) {
      const i64 first = chunk.first + done, count = min(together, chunk.count - done);
      const i64 next = first + count, next_count = min(together, last_row - next);
      const i64 tiles = ceildiv(count, kMr) * panels;
      Block strips{transposed_, padded_stride(k_range.count)};
      if (transposes_a) {
        a_.select(first, count);
        transpose(a_.rows(k_range.first, k_range.count, stage_), k_range.count, count, transposed_, strips.stride);
      } else {
        strips = a_.rows(first, count, stage_);
      }
      Prefetcher next_strips = transposes_a ? a_.prefetcher(k_range.first, k_range.count, next, next_count, tiles)
                                            : a_.prefetcher(next, next_count, k_range.first, k_range.count, tiles);
      for (i64 row = 0; row < count; row += kMr) {
        const Microkernel whole = find_microkernel(count - row, kNr, job_.bf16_dot);
        const Microkernel last = find_microkernel(count - row, columns_.count - (panels - 1) * kNr, job_.bf16_dot);
        const float* strip = strips.from(row, 0).data;
        float* to = acc + (done + row) * acc_stride_;
        for (i64 panel = 0; panel < panels; ++panel) {
          prefetches.count = 0, next_strips.advance(prefetches), next_panels_.advance(prefetches);
          (panel < panels - 1 ? whole : last)(strip, strips.stride, packed_ + panel * panel_floats_, k_range.count,
                                              to + panel * kNr, acc_stride_, update, prefetches);
        }
      }
    }
  }

  void write(Writer& writer, Range chunk, const float* acc) {
    if (!job_.transposed)
      return writer.write({acc, acc_stride_}, batch_, split_, chunk.first, chunk.count, columns_.first, columns_.count);
    const i64 stride = padded_stride(chunk.count), together = min(kTransposedFloats / stride / 8 * 8, 64);
    for (i64 done = 0; done < columns_.count; done += together) {
      const i64 count = min(together, columns_.count - done);
      transpose({acc + done, acc_stride_}, chunk.count, count, transposed_, stride);
      writer.write({transposed_, stride}, batch_, split_, columns_.first + done, count, chunk.first, chunk.count);
    }
  }

  const Gemm& job_;
  const Blocking& blocking_;
  const Range rows_, columns_;
  const i64 split_, batch_;
  const Range k_range_;
  Reader a_, b_;
  const i64 acc_stride_;
  float *const stage_, *const transposed_, *const acc_, *const panels_;
  const float* packed_;
  i64 panel_floats_;
  Prefetcher next_panels_;

  static_assert(kPanelsFloats + kStageFloats + kTransposedFloats + kAccFloats <= kWorkspaceFloats);
};

}  // namespace

TEMPLATE(gemm) { run_gemm(*reinterpret_cast<Gemm*>(arguments), thread, count); }

void run_gemm(Gemm& job, i64 thread, i64 count) {
  if (job.m <= 0 || job.n <= 0 || job.batches <= 0) return;
  const Blocking blocking(job, count);
  Writer writer(job.output);
  Caller prologue(job.output.epilogue.following());
  const i64 tasks = job.batches * job.split_k * blocking.column_blocks * blocking.row_blocks;
  float* workspace = job.workspace(thread);
  i64 packed_band = -1;
  job.each_task(tasks, thread, count, [&](i64 task) {
    const i64 band = task / blocking.row_blocks;
    const bool ends_band = (task + 1) % blocking.row_blocks == 0 && task + 1 < tasks;
    const Task following(job, blocking, task + 1, workspace, prologue);
    Task(job, blocking, task, workspace, prologue)
        .run(writer, blocking.keeps_panels && band == packed_band, ends_band ? &following : nullptr);
    packed_band = band;
  });
}
