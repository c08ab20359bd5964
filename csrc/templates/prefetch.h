// Software prefetch of the blocks that a micro-kernel will need next.
#pragma once

#include "vectors.h"

// Cache lines to prefetch, one at a time between multiplications: asked for together, they would stall the core.
struct PrefetchList {
  static constexpr i64 kCapacity = 512;
  const char* lines[kCapacity];
  i64 count;
};

// Goes through a block of memory that will be needed soon, in equal parts over `calls` calls of `advance`.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* start, i64 rows, i64 row_bytes, i64 stride_bytes, i64 calls)
      : row_(static_cast<const char*>(start)),
        rows_(rows),
        row_bytes_(row_bytes + (i64(start) | stride_bytes) % 64),
        stride_(stride_bytes),
        lines_(min(ceildiv(rows * ceildiv(row_bytes_, 64), calls), PrefetchList::kCapacity / 2)) {}

  // Appends the next few lines to the list.
  void advance(PrefetchList& prefetches) {
    if (rows_ <= 0) return;
    i64 count = prefetches.count;
    i64 at = at_;
    for (const i64 end = count + lines_; count < end;) {
      prefetches.lines[count++] = row_ + at;
      at += 64;
      if (at >= row_bytes_) {
        at = 0;
        row_ += stride_;
        if (--rows_ == 0) break;
      }
    }
    prefetches.count = count;
    at_ = at;
  }

 private:
  const char* row_ = nullptr;
  i64 rows_ = 0, row_bytes_ = 0, stride_ = 0, lines_ = 0, at_ = 0;
};
