// Memory for a plan's intermediates.
#pragma once

#include <cstddef>
#include <memory>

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
  std::unique_ptr<ArenaCache> nested_;
};

// The block of memory that one call checks out of the cache, and gives back when it ends.
class Arena {
 public:
  explicit Arena(ArenaCache& cache) : cache_(cache) {}
  Arena(const Arena&) = delete;
  ~Arena();
  // A later call ends the use of what an earlier one gave.
  void* reserve(size_t size);
  // The arena of the steps in a `Repeat`, which is in use beside this one.
  Arena& nested();

 private:
  ArenaCache& cache_;
  ArenaCache::Block block_;
  size_t needed_ = 0;
  std::unique_ptr<Arena> nested_;
};

}  // namespace pycompile
