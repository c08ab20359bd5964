// Memory for a plan's intermediates.
#pragma once

#include <cstddef>

namespace pycompile {

// Keeps the largest arena between calls, so that its pages stay mapped, until many calls in a row have left much of it
// unused. Its owner must serialize all uses, those by an `Arena` included.
class ArenaCache {
 public:
  ArenaCache() = default;
  ArenaCache(const ArenaCache&) = delete;
  ~ArenaCache() { clear(); }
  void clear();

 private:
  friend class Arena;
  struct Block {
    void* memory = nullptr;
    size_t size = 0;
  };

  Block spare_;
  int oversized_calls_ = 0;
};

// The block of memory that one call checks out of the cache, and gives back when it ends.
class Arena {
 public:
  explicit Arena(ArenaCache& cache) : cache_(cache) {}
  Arena(const Arena&) = delete;
  ~Arena();
  void* reserve(size_t size);

 private:
  ArenaCache& cache_;
  ArenaCache::Block block_;
  size_t needed_ = 0;
};

}  // namespace pycompile
