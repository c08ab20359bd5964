#include "operand.h"

#include "pairs.h"
#include "quantized.h"
#include "transpose.h"

Range Reader::in_elements(Range range, bool is_k) const {
  if (!paired_k_ || !is_k) return range;
  return {2 * range.first, max(min(2 * range.count, paired_k_ - 2 * range.first), 0)};
}

void Reader::select(i64 first, i64 count) {
  const Axis &y = operand_.y, &x = operand_.x;
  auto [first_column, columns] = in_elements({first, count}, !operand_.k_in_rows);
  first_column_ = first_column;
  columns_ = columns;
  run_count_ = 0;
  if (columns == 0 || staging_) return;
  i64 channel = first_column % operand_.segment;
  for (Pixel tap(first_column / operand_.segment, y.taps, x.taps); columns > 0; tap.advance(), channel = 0) {
    const i64 length = min(operand_.segment - channel, columns);
    const i64 dy = tap.y * y.dilation + y.origin, dx = tap.x * x.dilation + x.origin;
    const i64 offset =
        (tap.image * operand_.segment + channel) * operand_.channel_stride + dy * y.stride + dx * x.stride;
    runs_[run_count_++] = {start_ + offset, int(dy), int(dx), int(length), 1};
    columns -= length;
  }
  for (i64 at = run_count_ - 1; operand_.channel_stride != 1 && at > 0; --at)
    if (runs_[at].offset == runs_[at - 1].offset + 1 && runs_[at].length == runs_[at - 1].length)
      runs_[at - 1].neighbours += runs_[at].neighbours;
}

template <class T>
static void copy_rows(const T* from, i64 stride, i64 rows, i64 columns, float* to, i64 to_stride) {
  for (i64 row = 0; row < rows; ++row) copy_row(from + row * stride, columns, to + row * to_stride);
}

template <class T>
void Reader::im2col(const T* data, i64 first, i64 count, float* stage, i64 stride) const {
  const Axis y = operand_.y, x = operand_.x;
  Pixel pixel(first, y.pixels, x.pixels);
  for (i64 row = 0; row < count; ++row, pixel.advance()) {
    const i64 top = pixel.y * y.step, left = pixel.x * x.step;
    const T* corner = data + pixel.image * operand_.image_stride + top * y.stride + left * x.stride;
    float* to = stage + row * stride;
    for (const Run *run = runs_, *end = run + run_count_; run < end; ++run) {
      const i64 length = run->length;
      if (holds(y, top + run->y) && holds(x, left + run->x))
        copy_row(corner + run->offset, length, to);
      else
        fill_row(to, length, 0);
      to += length;
    }
  }
}

// Copies rows whose channels lie apart, as only those of weights do. They have one pixel to an image, and no padding.
template <class T>
void Reader::copy_weights(const T* data, i64 count, float* stage, i64 stride) const {
  const i64 row_step = operand_.image_stride, step = operand_.channel_stride;
  const i64 together = step > row_step ? count : 1;  // rows that share cache lines
  for (i64 first = 0; first < count; first += together)
    for (i64 at = 0; at < operand_.segment; at += kStrip) {
      float* to = stage + first * stride + at;
      for (const Run *run = runs_, *end = run + run_count_; run < end;) {
        const T* from = data + first * row_step + run->offset + at * step;
        const i64 length = run->length;
        auto copy = [&](auto used) {
          for (i64 row = 0; row < together; ++row)
            store(to + row * stride, gather<kStrip>(from + row * row_step, used, [&](int lane) { return lane * step; }),
                  used);
        };
        const i64 taps = run->neighbours >= 4 && length - at >= kStrip ? run->neighbours : 1;
        if (taps > 1)
          for (i64 row = 0; row < together; ++row)
            transpose_strip(from + row * row_step, step, taps, to + row * stride, length);
        else if (length - at >= kStrip)
          copy(Constant<kStrip>{});
        else if (length > at)
          copy(int(length - at));
        run += taps;
        to += taps * length;
      }
    }
}

Block Reader::unpaired_rows(i64 first, i64 count, float* stage) const {
  const i64 skipped = first * operand_.image_stride, stride = padded_stride(columns_ + kLanes);
  if (staging_) {
    staging_->stage(operand_, batch_, {first, count}, {first_column_, columns_}, stage, stride);
    return {stage, stride};
  }
  if (needs_no_stage())
    return {static_cast<const float*>(operand_.data) + runs_[0].offset + skipped, operand_.image_stride};
  if (operand_.type == kComputed) {
    if (run_count_) (*prologue_)(stage, stride, {first, count}, 1, {runs_[0].offset, columns_});
    return {stage, stride};
  }
  typed(operand_, [&](auto* data) {
    if (is_matrix())
      copy_rows(data + runs_[0].offset + skipped, operand_.image_stride, count, columns_, stage, stride);
    else if (operand_.channel_stride == 1)
      im2col(data, first, count, stage, stride);
    else
      copy_weights(data + skipped, count, stage, stride);
  });
  return {stage, stride};
}

Block Reader::rows(i64 first, i64 count, float* stage) const {
  if (!paired_k_) return unpaired_rows(first, count, stage);
  const Range rows = in_elements({first, count}, operand_.k_in_rows);
  const i64 stride = padded_stride(columns_ + kLanes);
  auto pair = [&]<class T>(const T* from, i64 from_stride) {
    (operand_.k_in_rows ? pair_rows<T> : pair_columns<T>)(from, from_stride, rows.count, columns_, stage, stride);
  };
  if (operand_.type != kComputed && is_matrix())
    typed(operand_, [&](auto* data) {
      pair(data + runs_[0].offset + rows.first * operand_.image_stride, operand_.image_stride);
    });
  else
    pair(unpaired_rows(rows.first, rows.count, stage).data, stride);
  return {stage, stride};
}

Prefetcher Reader::prefetcher(i64 top, i64 height, i64 left, i64 width, i64 calls) const {
  const Operand& it = operand_;
  const auto [first_row, rows] = in_elements({top, height}, it.k_in_rows);
  const auto [first_column, columns] = in_elements({left, width}, !it.k_in_rows);
  if (it.type == kComputed || it.y.pixels * it.x.pixels != 1 || rows <= 0 || columns <= 0 || !tap_count(it)) return {};
  if (staging_) return staging_->prefetcher(it, batch_, {first_row, rows}, {first_column, columns}, calls);
  // Whatever their order in memory, the taps of these channels lie between the first's and the last's.
  const i64 bytes = kElementBits[it.type] / 8;
  const i64 first_channel = first_column / tap_count(it);
  const i64 channels = ceildiv(columns, tap_count(it));
  const char* start = static_cast<const char*>(it.data) +
                      (start_ + first_row * it.image_stride + first_channel * it.channel_stride) * bytes;
  if (it.channel_stride > it.image_stride && it.channel_stride != 1)
    return {start, channels, rows * it.image_stride * bytes, it.channel_stride * bytes, calls};
  return {start, rows, channels * it.channel_stride * bytes, it.image_stride * bytes, calls};
}
