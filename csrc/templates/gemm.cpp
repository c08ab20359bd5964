// The GEMM driver, for matrix products and for convolutions as implicit GEMM. Types and tiles come from the
// micro-kernel.
//
// A block of B is packed into panels that stay in the second-level cache. Strips of A then pass by it, read where they
// lie, so the larger operand should be A. Threads share nothing but the tasks.
#include "gemm.h"

#include "gemv.h"
#include "microkernels/table.h"
#include "output.h"
#include "quantized.h"
#include "transpose.h"

namespace {

constexpr i64 kPackedWords = kLanes == 16 ? 1 << 17 : 1 << 16;  // half the second-level cache of such hosts
constexpr i64 kMaxKc = 384;
constexpr i64 kChunk = 48;  // rows that go to the output together
constexpr i64 kTasksPerThread = 12;

constexpr i64 largest(i64 MicrokernelDescriptor::* field) {
  i64 result = 0;
  for (const Microkernel& microkernel : kMicrokernels)
    if (microkernel.descriptor.*field > result) result = microkernel.descriptor.*field;
  return result;
}

// The parts of a thread's workspace. The stage may hold two elements for each word, before they are paired.
constexpr i64 kStageWords =
    2 * (kMaxKc * (kChunk + 3 * kLine) + largest(&MicrokernelDescriptor::nr) * (kMaxColumns + 3 * kLine));
constexpr i64 kTransposedWords = kChunk * (kMaxColumns + 2 * kLine);
constexpr i64 kAccWords = 3 << 17;
constexpr i64 kPanelsWords = 1 << 20;
static_assert(kStageWords + kTransposedWords + kAccWords + kPanelsWords <= kWorkspaceFloats);
static_assert(largest(&MicrokernelDescriptor::mr) <= kChunk && largest(&MicrokernelDescriptor::nr) <= kMaxColumns);

// For a micro-kernel that takes pairs of bfloat16: the length of k if the operand's must be put together as it is read,
// and 0 if they lie in memory as whole words.
i64 paired_k(const Operand& x, i64 k, const MicrokernelDescriptor& row) {
  if (row.a_type != kBfloat16) return 0;
  const bool has_contiguous_k = x.type == kBfloat16 && !x.k_in_rows && x.channel_stride == 1;
  const bool is_even = (k | x.batch_stride | x.image_stride | x.segment | x.y.stride | x.x.stride) % 2 == 0;
  return has_contiguous_k && is_even ? 0 : k;
}

// The operand with `kr` neighbours along k as one element, which a `Reader` copies as it would a float32.
Operand in_words(Operand operand, i64 kr) {
  if (kr == 1 || is_integer(operand.type)) return operand;
  operand.type = kFloat32;
  operand.batch_stride /= kr;
  operand.image_stride /= kr;
  operand.segment /= kr;
  operand.y.stride /= kr;
  operand.x.stride /= kr;
  return operand;
}

// A job as its micro-kernel sees it.
struct Problem {
  Problem(const Product& job, const Output& output, const StagedOperands& staged)
      : job(job),
        output(output),
        staged(staged),
        microkernel(kMicrokernels[job.microkernel]),
        mr(microkernel.descriptor.mr),
        nr(microkernel.descriptor.nr),
        k(staged.grouping.words ? staged.k : ceildiv(job.k, microkernel.descriptor.kr)),
        a_paired_k(paired_k(job.a, job.k, microkernel.descriptor)),
        b_paired_k(job.prepacked ? 0 : paired_k(job.b, job.k, microkernel.descriptor)),
        a(a_paired_k ? job.a : in_words(job.a, microkernel.descriptor.kr)),
        b(b_paired_k ? job.b : in_words(job.b, microkernel.descriptor.kr)) {}

  const Product& job;
  const Output& output;
  const StagedOperands& staged;
  const Microkernel& microkernel;
  const i64 mr, nr;
  const i64 k;  // in words
  const i64 a_paired_k, b_paired_k;
  const Operand a, b;
};

// How a GEMM is cut into cache blocks and tasks. Every thread works out the same.
struct Blocking {
  i64 kc;                             // the length of a block along k
  i64 k_unit, row_unit, column_unit;  // blocks begin at multiples of these
  i64 chunk;                          // rows that go to the output together
  i64 row_blocks, column_blocks;
  bool keeps_panels;  // of all of k, for the next task with the same columns
  i64 acc_words;      // the panels follow at once, since each huge page that is touched is resident whole
};

// The least multiple of `tile` that `unit` divides.
INLINE i64 common_multiple(i64 tile, i64 unit) {
  i64 multiple = tile;
  while (multiple % unit) multiple += tile;
  return multiple;
}

Blocking choose_blocking(const Problem& problem, i64 threads) {
  const Product& job = problem.job;
  const Operand& a = problem.a;
  const i64 unit = problem.output.unit;
  const i64 column_unit = job.transposed ? problem.nr : common_multiple(problem.nr, unit);
  const i64 whole_tiles = job.transposed ? common_multiple(problem.mr, unit) : problem.mr;
  const i64 row_unit = whole_tiles > kChunk ? unit : whole_tiles;
  const i64 chunk = round_up(kChunk, row_unit);

  const i64 patch_words = ceildiv(tap_count(a) * a.segment, problem.a_paired_k ? 2 : 1);
  const i64 patch = a.k_in_rows || tap_count(a) < 2 ? kLine : patch_words;
  const i64 group = problem.staged.grouping.words;
  const i64 k_unit = group ? kHeaderWords + group : patch <= kMaxColumns ? patch : kLine;
  const i64 split_length = max(ceildiv(problem.k, job.split_k), 1);
  const i64 max_kc = max(min(kMaxKc, kPackedWords / column_unit) / k_unit, 1) * k_unit;
  const i64 kc = round_up(ceildiv(split_length, ceildiv(split_length, max_kc)), k_unit);

  const i64 column_units = ceildiv(job.n, column_unit);
  const i64 max_column_units = max(min(kPackedWords / kc, kMaxColumns) / column_unit, 1);
  const i64 copies = job.batches * job.split_k;
  i64 column_blocks = ceildiv(column_units, max_column_units);
  // Each thread packs the columns of its tasks, so they should have different ones unless there are many rows.
  const i64 apart = ceildiv(round_up(copies * column_blocks, threads), copies);
  if (!job.prepacked && job.m * column_blocks < 64 * kLanes * (apart - column_blocks) * threads)
    column_blocks = max(column_blocks, min(apart, job.n / 64));
  column_blocks = min(column_blocks, column_units);
  const i64 columns = ceildiv(column_units, column_blocks) * column_unit;
  const i64 bands = copies * column_blocks;
  const i64 band_words = round_up(split_length, kc) * columns;
  // Few rows do not repay panels that outgrow the cache, if each thread can have whole bands instead.
  const bool takes_whole_bands = band_words > kPackedWords && job.m <= 4 * kChunk && bands % threads == 0;
  const bool keeps_panels = job.prepacked || (band_words <= kPanelsWords && !takes_whole_bands);

  const i64 row_units = ceildiv(job.m, row_unit);
  const i64 max_row_units = kc < split_length ? max(kAccWords / padded_stride(columns) / row_unit, 1) : row_units;
  const i64 min_row_blocks = ceildiv(row_units, max_row_units);
  const i64 wanted =
      keeps_panels && threads > 1 ? kTasksPerThread * threads : round_up(bands * min_row_blocks, threads);
  const i64 row_blocks = max(min_row_blocks, min(ceildiv(wanted, bands), ceildiv(job.m, chunk)));
  const i64 acc_rows = chunk + (kc < split_length ? ceildiv(row_units, row_blocks) * row_unit : 0);
  return {.kc = kc,
          .k_unit = k_unit,
          .row_unit = row_unit,
          .column_unit = column_unit,
          .chunk = chunk,
          .row_blocks = row_blocks,
          .column_blocks = column_blocks,
          .keeps_panels = keeps_panels,
          .acc_words = min(acc_rows * padded_stride(columns), kAccWords)};
}

// The rows in the next strip. The last two share theirs, since a strip of few would wait for its own accumulators.
INLINE i64 strip_height(i64 rows_left, i64 mr) {
  return rows_left >= 2 * mr ? mr : rows_left > mr ? ceildiv(rows_left, 2) : rows_left;
}

// One block of the result.
class Task {
 public:
  Task(const Problem& problem, const Blocking& blocking, i64 index, Word* workspace, Caller& prologue)
      : problem_(problem),
        job_(problem.job),
        blocking_(blocking),
        rows_(piece(job_.m, index % blocking.row_blocks, blocking.row_blocks, blocking.row_unit)),
        columns_(piece(job_.n, index / blocking.row_blocks % blocking.column_blocks, blocking.column_blocks,
                       blocking.column_unit)),
        split_(index / blocking.row_blocks / blocking.column_blocks % job_.split_k),
        batch_(index / blocking.row_blocks / blocking.column_blocks / job_.split_k),
        k_range_(piece(problem.k, split_, job_.split_k, blocking.k_unit)),
        a_(problem.a, batch_, &prologue, problem.staged.a, problem.a_paired_k),
        b_(problem.b, batch_, &prologue, problem.staged.b, problem.b_paired_k),
        panel_count_(ceildiv(columns_.count, problem.nr)),
        acc_stride_(padded_stride(round_up(columns_.count, kLanes))),
        stage_(workspace),
        transposed_(stage_ + kStageWords),
        acc_(transposed_ + kTransposedWords),
        panels_(acc_ + blocking.acc_words) {}

  // `following` is the task whose columns this thread is likely to pack next, if there is one.
  void run(Writer& writer, bool has_panels, const Task* following) {
    const Range whole = k_range_;
    const i64 end = whole.first + whole.count;
    const i64 last_row = rows_.first + rows_.count;
    const i64 tiles = ceildiv(rows_.count, problem_.mr) * panel_count_;
    i64 first = whole.first;
    do {
      const Range k_range = block_from(first);
      first += k_range.count;
      pack(k_range, has_panels);
      if (first < end)
        next_panels_ = has_panels ? Prefetcher() : b_prefetcher(first, tiles);
      else
        next_panels_ = following ? following->b_prefetcher(following->k_range_.first, tiles) : Prefetcher();
      if (!problem_.a.k_in_rows) a_.select(k_range.first, k_range.count);
      for (i64 row = rows_.first; row < last_row; row += blocking_.chunk) {
        const Range chunk{row, min(blocking_.chunk, last_row - row)};
        Word* acc = acc_ + (whole.count > blocking_.kc ? (row - rows_.first) * acc_stride_ : 0);
        next_output_ = first == end ? output_prefetcher(writer, chunk) : TilePrefetcher();
        multiply_chunk(chunk, k_range, acc, k_range.first == whole.first ? kAssign : kAccumulate);
        if (first == end) write(writer, chunk, acc);
      }
    } while (first < end);
  }

 private:
  Range block_from(i64 first) const { return {first, min(blocking_.kc, k_range_.first + k_range_.count - first)}; }

  const Word* prepacked_from(i64 first) const {
    const Word* start = static_cast<const Word*>(problem_.b.data) + batch_ * problem_.b.batch_stride;
    return start + columns_.first * problem_.k + first * problem_.nr;
  }

  // Points `packed_` at this block's panels, and packs them unless that is done.
  void pack(Range k_range, bool is_done) {
    if (job_.prepacked) {
      packed_ = prepacked_from(k_range.first);
      panel_words_ = problem_.k * problem_.nr;
      return;
    }
    Word* panels = panels_;
    if (blocking_.keeps_panels) panels += (k_range.first - k_range_.first) * panel_count_ * problem_.nr;
    packed_ = panels;
    panel_words_ = k_range.count * problem_.nr;
    if (is_done) return;
    const Microkernel& microkernel = problem_.microkernel;
    microkernel.pack_b(b_, columns_, k_range, stage_, panels);
    if (microkernel.a_offset) microkernel.correct_b(panels, panel_count_, k_range.count, problem_.staged.grouping);
  }

  Prefetcher b_prefetcher(i64 first, i64 calls) const {
    const Range k_range = block_from(first);
    if (job_.prepacked) {
      const i64 row_bytes = problem_.nr * sizeof(Word);
      return {prepacked_from(first), panel_count_, k_range.count * row_bytes, problem_.k * row_bytes, calls};
    }
    if (problem_.b.k_in_rows) return b_.prefetcher(k_range.first, k_range.count, columns_.first, columns_.count, calls);
    return b_.prefetcher(columns_.first, columns_.count, k_range.first, k_range.count, calls);
  }

  TilePrefetcher output_prefetcher(const Writer& writer, Range chunk) const {
    const i64 calls = ceildiv(chunk.count, problem_.mr) * panel_count_;
    if (job_.transposed) return writer.prefetcher(batch_, split_, columns_, chunk, calls);
    return writer.prefetcher(batch_, split_, chunk, columns_, calls);
  }

  void multiply_chunk(Range chunk, Range k_range, Word* acc, Update update) {
    const i64 mr = problem_.mr, nr = problem_.nr, panels = panel_count_;
    const auto kernel_for = problem_.microkernel.kernel_for;
    const i64 last_row = rows_.first + rows_.count;
    const bool transposes_a = problem_.a.k_in_rows;
    const i64 together = transposes_a || a_.is_in_place() ? kChunk : mr;
    const i64 last_columns = columns_.count - (panels - 1) * nr;
    i64 height = 0;
    TileKernel whole = nullptr, last = nullptr;
    PrefetchList prefetches;
    for (i64 done = 0; done < chunk.count; done += together) {
      const Range rows{chunk.first + done, min(together, chunk.count - done)};
      const i64 next = rows.first + rows.count;
      const i64 next_count = min(together, last_row - next), calls = ceildiv(rows.count, mr) * panels;
      Block strips{transposed_, padded_stride(k_range.count)};
      Prefetcher next_strips;
      if (transposes_a) {
        a_.select(rows.first, rows.count);
        transpose(a_.rows(k_range.first, k_range.count, stage_), k_range.count, rows.count, transposed_, strips.stride);
        next_strips = a_.prefetcher(k_range.first, k_range.count, next, next_count, calls);
      } else {
        strips = a_.rows(rows.first, rows.count, stage_);
        next_strips = a_.prefetcher(next, next_count, k_range.first, k_range.count, calls);
      }
      for (i64 row = 0; row < rows.count; row += height) {
        if (const i64 wanted = strip_height(rows.count - row, mr); wanted != height) {
          height = wanted;
          whole = kernel_for(height, nr);
          last = kernel_for(height, last_columns);
        }
        const Word* strip = strips.from(row, 0).data;
        Word* to = acc + (done + row) * acc_stride_;
        for (i64 panel = 0; panel < panels; ++panel) {
          prefetches.count = 0;
          next_strips.advance(prefetches);
          next_panels_.advance(prefetches);
          next_output_.advance(prefetches);
          const TileKernel kernel = panel < panels - 1 ? whole : last;
          kernel(strip, strips.stride, packed_ + panel * panel_words_, k_range.count, to + panel * nr, acc_stride_,
                 update, prefetches, problem_.staged.grouping);
        }
      }
    }
  }

  void write(Writer& writer, Range chunk, const Word* acc) {
    if (!job_.transposed)
      return writer.write({acc, acc_stride_}, batch_, split_, chunk.first, chunk.count, columns_.first, columns_.count);
    const i64 stride = padded_stride(chunk.count);
    const i64 together = min(kTransposedWords / stride / 8 * 8, 64);
    for (i64 done = 0; done < columns_.count; done += together) {
      const i64 count = min(together, columns_.count - done);
      transpose({acc + done, acc_stride_}, chunk.count, count, transposed_, stride);
      writer.write({transposed_, stride}, batch_, split_, columns_.first + done, count, chunk.first, chunk.count);
    }
  }

  const Problem& problem_;
  const Product& job_;
  const Blocking& blocking_;
  const Range rows_, columns_;
  const i64 split_, batch_;
  const Range k_range_;
  Reader a_, b_;
  const i64 panel_count_, acc_stride_;
  Word *const stage_, *const transposed_, *const acc_, *const panels_;
  const Word* packed_;
  i64 panel_words_;
  Prefetcher next_panels_;
  TilePrefetcher next_output_;
};

}  // namespace

TEMPLATE(gemm) {
  Gemm& job = *reinterpret_cast<Gemm*>(arguments);
  suits_gemv(job) ? run_gemv(job, thread, count) : run_gemm(job, thread, count);
}

void run_gemm(Gemm& job, i64 thread, i64 count) { run_gemm(job, job.output, {}, thread, count); }

void run_gemm(Product& job, const Output& output, const StagedOperands& staged, i64 thread, i64 count) {
  if (job.m <= 0 || job.n <= 0 || job.batches <= 0) return;
  const Problem problem(job, output, staged);
  const Blocking blocking = choose_blocking(problem, count);
  Writer writer(output);
  Caller prologue(next_callback(output.epilogue));
  const i64 tasks = job.batches * job.split_k * blocking.column_blocks * blocking.row_blocks;
  Word* workspace = workspace_of(job, thread);
  i64 packed_band = -1;
  each_task(job, tasks, thread, count, [&](i64 task) {
    const i64 band = task / blocking.row_blocks;
    const bool ends_band = (task + 1) % blocking.row_blocks == 0 && task + 1 < tasks;
    const Task following(problem, blocking, task + 1, workspace, prologue);
    Task(problem, blocking, task, workspace, prologue)
        .run(writer, blocking.keeps_panels && band == packed_band, ends_band ? &following : nullptr);
    packed_band = band;
  });
}
