// Register tiles, and the copies that feed them. Everything here works on small blocks that lie in a cache.
//
// This folder is built once for each instruction set. A template is a kernel like a generated one: every thread calls
// it with the same arguments, which are laid out as one of the structs that `pycompile.inductor.templates` mirrors.
#pragma once

#include "../../pycompile/inductor/cpp/prelude.h"

#define TEMPLATE(name) \
  extern "C" __attribute__((visibility("default"))) void name(i64* arguments, i64 thread, i64 count)
#define UNROLLED _Pragma("GCC unroll 16")

constexpr int kLanes = VECTOR_BYTES / 4;
constexpr int kMr = 6, kNrVectors = kLanes == 16 ? 4 : 2;  // as many sums as the registers hold
constexpr int kNr = kLanes * kNrVectors;
constexpr int kLine = 16;                  // floats in a cache line
constexpr i64 kWorkspaceFloats = 1 << 21;  // for each thread
using Vector = V<float, kLanes>;

INLINE i64 ceildiv(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE i64 round_up(i64 a, i64 unit) { return ceildiv(a, unit) * unit; }
INLINE Vector broadcast(float value) { return splat<float, kLanes>(value); }
INLINE Vector get(const float* from) { return load<kLanes>(from, kLanes); }
INLINE void put(float* to, Vector x) { store(to, x, kLanes); }

struct Range {
  i64 first, count;
};

// One of `pieces` nearly equal pieces, which begin at multiples of `unit`.
INLINE Range piece(i64 length, i64 index, i64 pieces, i64 unit) {
  const i64 first = share(length, index, pieces, unit);
  return {first, share(length, index + 1, pieces, unit) - first};
}

// A row stride that keeps the rows of a block in different sets of the cache.
INLINE i64 padded_stride(i64 length) { return round_up(length, kLine) | kLine; }

INLINE float sum_of_lanes(Vector x) {
  return across_lanes(x, [](auto a, auto b) { return a + b; })[0];
}

constexpr i64 kQueues = 8;

// What the arguments of every template begin with.
struct Job {
  i64 taken[kQueues];
  float* workspaces;

  float* workspace(i64 thread) const { return workspaces + thread * kWorkspaceFloats; }

  // A thread works through a run of neighbouring tasks, and then helps with the others' runs: cores differ in speed.
  // No result depends on which thread computed it.
  template <class Body>
  void each_task(i64 tasks, i64 thread, i64 count, Body body) {
    const i64 queues = min(count, kQueues);
    for (i64 turn = 0; turn < queues; ++turn) {
      const i64 queue = (thread + turn) % queues;
      const Range run = piece(tasks, queue, queues, 1);
      for (i64 at; (at = __atomic_fetch_add(taken + queue, 1, __ATOMIC_RELAXED)) < run.count;) body(run.first + at);
    }
  }
};

// A generated kernel that works on one tile at a time. Its arguments follow it: the address of the fault flag, room
// for the tile and its place, and then its own.
struct Callback {
  static constexpr int kMaxArguments = 128;
  void (*kernel)(const i64* arguments, i64 thread, i64 count);
  i64 argument_count;

  const i64* arguments() const { return reinterpret_cast<const i64*>(this + 1); }
  const Callback& following() const { return *reinterpret_cast<const Callback*>(arguments() + argument_count); }
};

// One thread's calls of it.
class Caller {
 public:
  explicit Caller(const Callback& callback) : callback_(callback) {
    __builtin_memcpy(arguments_, callback.arguments(), callback.argument_count * sizeof(i64));
  }

  void operator()(const float* tile, i64 stride, Range rows, i64 row_step, Range columns) {
    const i64 place[] = {i64(tile), stride, rows.first, row_step, rows.count, columns.first, columns.count};
    __builtin_memcpy(arguments_ + 1, place, sizeof place);
    callback_.kernel(arguments_, 0, 1);
  }

 private:
  const Callback& callback_;
  i64 arguments_[Callback::kMaxArguments];
};

enum ElementType : i64 { kFloat32, kBfloat16, kFloat16, kComputed };  // the last comes from a prologue

// Calls `body` with `data` as a pointer to its elements.
template <class Body>
INLINE void typed(const void* data, ElementType type, Body body) {
  if (type == kFloat32) return body(static_cast<const float*>(data));
  if (type == kBfloat16) return body(static_cast<const bfloat16*>(data));
  body(static_cast<const float16*>(data));
}

template <int N>
struct Constant {
  constexpr operator int() const { return N; }
};

// Calls `body` with a number from 1 to Most as a constant.
template <int Max, class Body>
INLINE void with_constant(i64 number, Body body) {
  if constexpr (Max > 1)
    if (number < Max) return with_constant<Max - 1>(number, body);
  body(Constant<Max>{});
}

// Calls `body(start, lanes)` for each vector of a row.
template <class Body>
INLINE void each_vector(i64 length, Body body) {
  i64 start = 0;
  for (; start + kLanes <= length; start += kLanes) body(start, Constant<kLanes>{});
  if (start < length) body(start, int(length - start));
}

// These two write whole vectors, so `to` needs room past the end.
template <class T>
INLINE void copy_row(const T* from, i64 length, float* to) {
  each_vector(length, [&](i64 at, auto used) { put(to + at, load<kLanes>(from + at, used)); });
}

INLINE void fill_row(float* to, i64 length, float value) {
  Vector filler = broadcast(value);
  asm("" : "+m"(filler));  // or the loop becomes a call of memset, which is slow on short rows
  for (i64 at = 0; at < length; at += kLanes) put(to + at, filler);
}

struct Block {
  const float* data;
  i64 stride;    // from row to row
  i64 step = 1;  // from column to column
  Block transposed() const { return {data, step, stride}; }
  Block from(i64 row, i64 column) const { return {data + row * stride + column * step, stride, step}; }
};

// What to do with the product: write it, or add it to what is there.
enum Update { kAssign, kAccumulate };

// `to` gets a [rows x k] times b [k x columns], in whole vectors. `a` may have any strides; the rows
// of `b` are contiguous.
void multiply(Block a, Block b, i64 rows, i64 columns, i64 k, float* to, i64 to_stride, Update update);

// Cache lines to prefetch, one at a time between multiplications: asked for together, they would stall the core.
struct PrefetchList {
  static constexpr i64 kCapacity = 512;
  const char* lines[kCapacity];
  i64 count;
};

// Goes through a block of memory that will be needed soon, a few lines at a time.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const void* start, i64 rows, i64 row_bytes, i64 stride_bytes, i64 calls)
      : row_(static_cast<const char*>(start)),
        rows_(rows),
        row_bytes_(row_bytes + (i64(start) | stride_bytes) % 64),
        stride_(stride_bytes),
        lines_(min(ceildiv(rows * ceildiv(row_bytes_, 64), calls), PrefetchList::kCapacity / 2)) {}

  void advance(PrefetchList& prefetches) {
    if (rows_ <= 0) return;
    i64 count = prefetches.count, at = at_;
    for (const i64 end = count + lines_; count < end;) {
      prefetches.lines[count++] = row_ + at;
      if ((at += 64) >= row_bytes_ && (at = 0, row_ += stride_, --rows_ == 0)) break;
    }
    prefetches.count = count, at_ = at;
  }

 private:
  const char* row_ = nullptr;
  i64 rows_ = 0, row_bytes_ = 0, stride_ = 0, lines_ = 0, at_ = 0;
};

// `multiply` for one register tile. The rows of `a` are contiguous, and `panel` has rows of kNr.
using Microkernel = void (*)(const float* a, i64 a_stride, const float* panel, i64 k, float* to, i64 to_stride,
                             Update update, const PrefetchList& prefetches);
// With `bf16_dot`, each element holds two bfloat16 numbers that are neighbours along k.
Microkernel find_microkernel(i64 rows, i64 columns, bool bf16_dot);
