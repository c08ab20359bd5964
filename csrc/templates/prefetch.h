// Software prefetch of the blocks that a micro-kernel will need next.
#pragma once

#include "vectors.h"

// Cache lines to prefetch, one at a time between multiplications: asked for together, they would stall the core.
struct PrefetchList {
  static constexpr i64 kSources = 4;  // both operands and both of an output's streams
  static constexpr i64 kCapacity = 256 * kSources;
  const char* lines[kCapacity];
  i64 count;
};

// Goes through a block of memory that will be needed soon, in equal parts over `calls` calls of `advance`.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* start, i64 rows, i64 row_bytes, i64 stride_bytes, i64 calls)
      : row_(static_cast<const char*>(start)), stride_(stride_bytes) {
    const bool is_dense = row_bytes == stride_bytes && rows > 0;
    rows_ = is_dense ? 1 : rows;
    row_bytes_ = is_dense ? rows * row_bytes + i64(start) % 64 : row_bytes + (i64(start) | stride_bytes) % 64;
    lines_ = min(ceildiv(rows_ * ceildiv(row_bytes_, 64), calls), PrefetchList::kCapacity / PrefetchList::kSources);
  }

  // Appends the next few lines to the list.
  void advance(PrefetchList& prefetches) {
    i64 count = prefetches.count;
    each_next_line([&](const char* line) { prefetches.lines[count++] = line; });
    prefetches.count = count;
  }

  // Prefetches the next few lines at once.
  void advance() {
    each_next_line([](const char* line) { __builtin_prefetch(line, 0, 2); });
  }

 private:
  template <class Body>
  void each_next_line(Body body) {
    if (rows_ <= 0) return;
    const i64 row_bytes = row_bytes_;
    const char* row = row_;
    i64 at = at_;
    for (i64 left = lines_; left > 0; --left) {
      body(row + at);
      at += 64;
      if (at >= row_bytes) {
        at = 0;
        row += stride_;
        if (--rows_ == 0) break;
      }
    }
    row_ = row;
    at_ = at;
  }

  const char* row_ = nullptr;
  i64 rows_ = 0, row_bytes_ = 0, stride_ = 0, lines_ = 0, at_ = 0;
};
