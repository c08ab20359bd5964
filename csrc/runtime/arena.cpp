#include "arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <utility>

namespace pycompile {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kHugePage = 1 << 21;
constexpr size_t kToleratedExcess = 32 << 20;  // bytes
constexpr int kMaxOversizedCalls = 100;

void* allocate_pages(size_t size) {
  const size_t page = size < 2 * kHugePage ? kAlignment : kHugePage;
  const size_t whole = (size / page + 1) * page;
  void* memory = std::aligned_alloc(page, whole);
  if (!memory) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)  // With small pages, the parts of a packed block collide in the cache.
  if (page == kHugePage) madvise(memory, whole, MADV_HUGEPAGE);
#endif
  return memory;
}

}  // namespace

void ArenaCache::clear() {
  std::free(std::exchange(spare_, {}).memory);
  if (nested_) nested_->clear();
}

Arena::~Arena() {
  if (!nested_ && cache_.nested_) Arena unused(*cache_.nested_);  // which counts a call that needed none of it
  if (block_.size > cache_.spare_.size) std::swap(block_, cache_.spare_);
  std::free(block_.memory);
  const bool is_oversized = cache_.spare_.size > needed_ + std::max(needed_ / 4, kToleratedExcess);
  cache_.oversized_calls_ = is_oversized ? cache_.oversized_calls_ + 1 : 0;
  if (cache_.oversized_calls_ >= kMaxOversizedCalls) cache_.clear();
}

void* Arena::reserve(size_t size) {
  needed_ = std::max(needed_, size);
  if (!block_.memory) std::swap(block_, cache_.spare_);
  if (block_.size < size || !block_.memory) {
    std::free(std::exchange(block_, {}).memory);
    block_ = {allocate_pages(size), size};
  }
  return block_.memory;
}

Arena& Arena::nested() {
  if (!cache_.nested_) cache_.nested_ = std::make_unique<ArenaCache>();
  if (!nested_) nested_ = std::make_unique<Arena>(*cache_.nested_);
  return *nested_;
}

}  // namespace pycompile
