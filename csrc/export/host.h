// The host of a plan in an exported model, whose tensors are plain memory.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <random>
#include <vector>

#include "../runtime/host.h"
#include "pool.h"

namespace pycompile::exported {

struct Free {
  void operator()(char* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<char, Free>;

inline Memory allocate_bytes(int64_t bytes) {
  void* memory;
  if (posix_memalign(&memory, 64, std::max<int64_t>(bytes, 1))) throw std::bad_alloc();
  return Memory(static_cast<char*>(memory));
}

// The contents of a value register: a tensor or a number.
struct Slot {
  char* data = nullptr;
  int64_t element_bytes = 0;
  int64_t number = 0;
  std::shared_ptr<Memory> owner;  // none for an input or a weight
  std::vector<int64_t> sizes;     // known only if the plan has made the tensor
};

class PlainHost final : public Host {
 public:
  PlainHost(size_t value_count, std::span<const Slot> constants, Pool& pool)
      : slots_(value_count), constants_(constants), pool_(pool) {}

  Slot& operator[](Value value) { return slots_[value]; }

  int64_t thread_count() override { return pool_.size(); }
  void run_parallel(Region& region, int64_t) override {
    pool_.run([&](int thread, int count) { region.run(thread, count); });
  }

  int64_t read_number(Value number) override { return slots_[number].number; }
  void* read_address(Value tensor) override { return slots_[tensor].data; }
  void load_constant(Value result, Constant tensor) override { slots_[result] = constants_[tensor]; }
  void release(Value value) override { slots_[value] = {}; }

  void allocate(Value result, ElementType dtype, Device, Layout layout) override {
    auto owner = std::make_shared<Memory>(allocate_bytes(bytes_spanned(layout, dtype.bytes)));
    slots_[result] = {owner->get(), dtype.bytes, 0, owner, {layout.sizes, layout.sizes + layout.rank}};
  }

  void view(Value result, Value base, int64_t offset, Layout layout) override {
    Slot& slot = slots_[result] = slots_[base];
    slot.data += offset * slot.element_bytes;
    slot.sizes.assign(layout.sizes, layout.sizes + layout.rank);
  }

  void draw_seed(Value result, Device device) override {
    const int64_t size = 2, stride = 1;
    allocate(result, {0, sizeof(uint32_t)}, device, {1, &size, &stride});
    std::random_device entropy;
    std::generate_n(reinterpret_cast<uint32_t*>(slots_[result].data), size, std::ref(entropy));
  }

  void copy_into(Value, Value) override { throw std::logic_error("an exported model writes to no input"); }

 private:
  static int64_t bytes_spanned(Layout layout, int64_t element_bytes) {
    if (std::count(layout.sizes, layout.sizes + layout.rank, 0)) return 0;
    int64_t bytes = element_bytes;
    for (int64_t dim = 0, more; dim < layout.rank; ++dim)
      if (__builtin_mul_overflow(layout.sizes[dim] - 1, layout.strides[dim], &more) ||
          __builtin_mul_overflow(more, element_bytes, &more) || __builtin_add_overflow(bytes, more, &bytes))
        throw std::bad_alloc();
    return bytes;
  }

  std::vector<Slot> slots_;
  std::span<const Slot> constants_;
  Pool& pool_;
};

}  // namespace pycompile::exported
