// Matrix products and convolutions.
//
// A block of the right operand is packed into panels that stay in the second-level cache. Strips of the left one then
// pass by it, read where they lie, so the larger operand should be on the left. Threads share nothing but the tasks.
#include "product.h"

namespace {

constexpr i64 kPackedFloats = kLanes == 16 ? 1 << 17 : 1 << 16;  // half the second-level cache of such hosts
constexpr i64 kDepth = 384;
constexpr i64 kChunk = 48;  // rows that go to the output together
constexpr i64 kSumsFloats = 3 << 17, kPanelsFloats = 1 << 20;
constexpr i64 kTasksPerThread = 12;

// How a product is cut up. Every thread works out the same.
struct Blocking {
  Blocking(const Product& product, i64 threads) {
    const Operand& left = product.left;
    const i64 patch = left.depth_in_rows || left.taps() < 2 ? kLine : left.taps() * left.segment;
    const i64 part_depth = max(ceildiv(product.depth, product.parts), 1), unit = product.output.unit;
    depth_unit = patch <= kMostColumns ? patch : kLine;
    for (column_unit = kPanel; !product.transposed && column_unit % unit;) column_unit += kPanel;
    for (row_unit = kTileRows; product.transposed && row_unit % unit;) row_unit += kTileRows;
    row_unit = row_unit > kChunk ? unit : row_unit;
    chunk = round_up(kChunk, row_unit);
    const i64 deepest = max(min(kDepth, kPackedFloats / column_unit) / depth_unit, 1) * depth_unit;
    depth = round_up(ceildiv(part_depth, ceildiv(part_depth, deepest)), depth_unit);

    const i64 column_units = ceildiv(product.columns, column_unit), row_units = ceildiv(product.rows, row_unit);
    const i64 widest = max(min(kPackedFloats / depth, kMostColumns) / column_unit, 1);
    const i64 copies = product.batches * product.parts;
    column_blocks = ceildiv(column_units, widest);
    // Each thread packs the columns of its tasks, so they should have different ones unless there are many rows.
    const i64 apart = ceildiv(round_up(copies * column_blocks, threads), copies);
    if (!product.packed && product.rows * column_blocks < 64 * kLanes * (apart - column_blocks) * threads)
      column_blocks = max(column_blocks, min(apart, product.columns / 64));
    column_blocks = min(column_blocks, column_units);
    const i64 columns = ceildiv(column_units, column_blocks) * column_unit, bands = copies * column_blocks;
    keeps_panels = product.packed || round_up(part_depth, depth) * columns <= kPanelsFloats;
    const i64 tallest = depth < part_depth ? max(kSumsFloats / padded_stride(columns) / row_unit, 1) : row_units;
    const i64 least = ceildiv(row_units, tallest);
    const i64 wanted = keeps_panels && threads > 1 ? kTasksPerThread * threads : round_up(bands * least, threads);
    row_blocks = max(least, min(ceildiv(wanted, bands), ceildiv(product.rows, chunk)));
  }

  i64 depth, depth_unit, row_unit, column_unit, chunk, row_blocks, column_blocks;
  bool keeps_panels;  // of the whole depth, for the next task with the same columns
};

// One block of the result.
class Task {
 public:
  Task(const Product& product, const Blocking& blocking, i64 index, float* workspace, Caller& prologue)
      : product_(product),
        blocking_(blocking),
        rows_(piece(product.rows, index % blocking.row_blocks, blocking.row_blocks, blocking.row_unit)),
        columns_(piece(product.columns, index / blocking.row_blocks % blocking.column_blocks, blocking.column_blocks,
                       blocking.column_unit)),
        part_(index / blocking.row_blocks / blocking.column_blocks % product.parts),
        batch_(index / blocking.row_blocks / blocking.column_blocks / product.parts),
        depths_(piece(product.depth, part_, product.parts, blocking.depth_unit)),
        left_(product.left, batch_, &prologue),
        right_(product.right, batch_, &prologue),
        sums_stride_(padded_stride(round_up(columns_.count, kLanes))),
        stage_(workspace),
        turned_(stage_ + kStageFloats),
        sums_(turned_ + kTurnedFloats),
        panels_(sums_ + kSumsFloats) {}

  // `following` is the task whose columns this thread is likely to pack next, if there is one.
  void run(Writer& writer, bool has_panels, const Task* following) {
    const Range whole = depths_;
    const i64 end = whole.first + whole.count, last_row = rows_.first + rows_.count;
    const i64 tiles = ceildiv(rows_.count, kTileRows) * ceildiv(columns_.count, kPanel);
    i64 first = whole.first;
    do {
      const Range depths = block_from(first);
      first += depths.count;
      pack(depths, has_panels);
      next_panels_ = first < end ? has_panels ? Lookahead() : lookahead(first, tiles)
                     : following ? following->lookahead(following->depths_.first, tiles)
                                 : Lookahead();
      if (!product_.left.depth_in_rows) left_.select(depths.first, depths.count);
      for (i64 row = rows_.first; row < last_row; row += blocking_.chunk) {
        const Range chunk{row, min(blocking_.chunk, last_row - row)};
        float* sums = sums_ + (whole.count > blocking_.depth ? (row - rows_.first) * sums_stride_ : 0);
        multiply_chunk(chunk, depths, sums, depths.first == whole.first ? kAssign : kAdd);
        if (first == end) write(writer, chunk, sums);
      }
    } while (first < end);
  }

 private:
  static constexpr i64 kStageFloats = kDepth * (kChunk + 3 * kLine) + kPanel * (kMostColumns + 3 * kLine);
  static constexpr i64 kTurnedFloats = kChunk * (kMostColumns + 2 * kLine);

  Range block_from(i64 first) const { return {first, min(blocking_.depth, depths_.first + depths_.count - first)}; }

  const float* already_packed(i64 first) const {
    const float* start = static_cast<const float*>(product_.right.data) + batch_ * product_.right.batch_stride;
    return start + columns_.first * product_.depth + first * kPanel;
  }

  void pack(Range depths, bool is_done) {
    if (product_.packed) {
      packed_ = already_packed(depths.first), panel_floats_ = product_.depth * kPanel;
      return;
    }
    float* panels =
        panels_ + blocking_.keeps_panels * (depths.first - depths_.first) * round_up(columns_.count, kPanel);
    packed_ = panels, panel_floats_ = depths.count * kPanel;
    if (is_done) return;
    if (product_.right.depth_in_rows) {
      right_.select(columns_.first, columns_.count);
      for (i64 first = 0; first < depths.count; first += 8) {
        const i64 count = min(8, depths.count - first);
        const Block block = right_.rows(depths.first + first, count, stage_);
        each_vector(columns_.count, [&](i64 column, auto used) {
          float* to = panels + column / kPanel * panel_floats_ + first * kPanel + column % kPanel;
          for (i64 row = 0; row < count; ++row) {
            if (column % kLine == 0) __builtin_prefetch(block.from(row + 8, column).data);
            put(to + row * kPanel, load<kLanes>(block.from(row, column).data, used));
          }
        });
      }
      return;
    }
    right_.select(depths.first, depths.count);
    for (i64 column = 0; column < columns_.count; column += kPanel) {
      const i64 count = min(kPanel, columns_.count - column);
      float* to = panels + column * depths.count;
      if (count % kLanes) fill_row(to, panel_floats_, 0);  // what is left there may be subnormal, and so slow
      transpose(right_.rows(columns_.first + column, count, stage_), count, depths.count, to, kPanel);
    }
  }

  Lookahead lookahead(i64 first, i64 calls) const {
    const Range depths = block_from(first);
    if (product_.packed)
      return {already_packed(first), ceildiv(columns_.count, kPanel), depths.count * kPanel * 4,
              product_.depth * kPanel * 4, calls};
    if (product_.right.depth_in_rows)
      return right_.lookahead(depths.first, depths.count, columns_.first, columns_.count, calls);
    return right_.lookahead(columns_.first, columns_.count, depths.first, depths.count, calls);
  }

  void multiply_chunk(Range chunk, Range depths, float* sums, Update update) {
    const i64 panels = ceildiv(columns_.count, kPanel), last_row = rows_.first + rows_.count;
    Wishes wishes;
    const bool turns = product_.left.depth_in_rows;
    const i64 together = turns ? kChunk : kTileRows;
    for (i64 done = 0; done < chunk.count; done += together) {
      const i64 first = chunk.first + done, count = min(together, chunk.count - done);
      const i64 next = first + count, next_count = min(together, last_row - next);
      const i64 tiles = ceildiv(count, kTileRows) * panels;
      Block strips{turned_, padded_stride(depths.count)};
      if (turns) {
        left_.select(first, count);
        transpose(left_.rows(depths.first, depths.count, stage_), depths.count, count, turned_, strips.stride);
      } else {
        strips = left_.rows(first, count, stage_);
      }
      Lookahead next_strips = turns ? left_.lookahead(depths.first, depths.count, next, next_count, tiles)
                                    : left_.lookahead(next, next_count, depths.first, depths.count, tiles);
      for (i64 row = 0; row < count; row += kTileRows) {
        const Tile whole = find_tile(count - row, kPanel, product_.pairs);
        const Tile last = find_tile(count - row, columns_.count - (panels - 1) * kPanel, product_.pairs);
        const float* strip = strips.from(row, 0).data;
        float* to = sums + (done + row) * sums_stride_;
        for (i64 panel = 0; panel < panels; ++panel) {
          wishes.count = 0, next_strips.advance(wishes), next_panels_.advance(wishes);
          (panel < panels - 1 ? whole : last)(strip, strips.stride, packed_ + panel * panel_floats_, depths.count,
                                              to + panel * kPanel, sums_stride_, update, wishes);
        }
      }
    }
  }

  void write(Writer& writer, Range chunk, const float* sums) {
    if (!product_.transposed)
      return writer.write({sums, sums_stride_}, batch_, part_, chunk.first, chunk.count, columns_.first,
                          columns_.count);
    const i64 stride = padded_stride(chunk.count), together = min(kTurnedFloats / stride / 8 * 8, 64);
    for (i64 done = 0; done < columns_.count; done += together) {
      const i64 count = min(together, columns_.count - done);
      transpose({sums + done, sums_stride_}, chunk.count, count, turned_, stride);
      writer.write({turned_, stride}, batch_, part_, columns_.first + done, count, chunk.first, chunk.count);
    }
  }

  const Product& product_;
  const Blocking& blocking_;
  const Range rows_, columns_;
  const i64 part_, batch_;
  const Range depths_;
  Reader left_, right_;
  const i64 sums_stride_;
  float *const stage_, *const turned_, *const sums_, *const panels_;
  const float* packed_;
  i64 panel_floats_;
  Lookahead next_panels_;

  static_assert(kPanelsFloats + kStageFloats + kTurnedFloats + kSumsFloats <= kWorkspaceFloats);
};

}  // namespace

TEMPLATE(product) { run_product(*reinterpret_cast<Product*>(arguments), thread, count); }

void run_product(Product& product, i64 thread, i64 count) {
  if (product.rows <= 0 || product.columns <= 0 || product.batches <= 0) return;
  const Blocking blocking(product, count);
  Writer writer(product.output);
  Caller prologue(product.output.epilogue.following());
  const i64 tasks = product.batches * product.parts * blocking.column_blocks * blocking.row_blocks;
  float* workspace = product.workspace(thread);
  i64 packed_band = -1;
  product.each_task(tasks, thread, count, [&](i64 task) {
    const i64 band = task / blocking.row_blocks;
    const bool ends_band = (task + 1) % blocking.row_blocks == 0 && task + 1 < tasks;
    const Task following(product, blocking, task + 1, workspace, prologue);
    Task(product, blocking, task, workspace, prologue)
        .run(writer, blocking.keeps_panels && band == packed_band, ends_band ? &following : nullptr);
    packed_band = band;
  });
}
