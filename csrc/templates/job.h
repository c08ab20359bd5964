// How a template is called, shares out its tasks, and calls generated kernels.
//
// A template is a kernel like a generated one: every thread calls it with the same arguments, which are laid out as
// one of the structs in structs.h.
#pragma once

#include "vectors.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define TEMPLATE(name) EXPORTED void name(i64* arguments, i64 thread, i64 count)

INLINE float* workspace_of(const Job& job, i64 thread) { return job.workspaces + thread * kWorkspaceFloats; }

// Calls `body(task)` for the tasks that this thread takes, with work stealing.
//
// A thread works through a run of neighbouring tasks, and then helps with the others' runs: cores differ in speed.
// No result depends on which thread computed it.
template <class Body>
inline void each_task(Job& job, i64 tasks, i64 thread, i64 count, Body body) {
  const i64 queues = min(count, kQueues);
  for (i64 turn = 0; turn < queues; ++turn) {
    const i64 queue = (thread + turn) % queues;
    const Range run = piece(tasks, queue, queues, 1);
    for (i64 at; (at = __atomic_fetch_add(job.taken + queue, 1, __ATOMIC_RELAXED)) < run.count;) body(run.first + at);
  }
}

INLINE const i64* arguments_of(const Callback& callback) { return reinterpret_cast<const i64*>(&callback + 1); }

// The callback that follows this one's arguments.
INLINE const Callback& next_callback(const Callback& callback) {
  return *reinterpret_cast<const Callback*>(arguments_of(callback) + callback.argument_count);
}

// One thread's calls of a callback. It has its own copy of the arguments, into which it writes each tile's place.
class Caller {
 public:
  explicit Caller(const Callback& callback) : callback_(callback) {
    __builtin_memcpy(arguments_, arguments_of(callback), callback.argument_count * sizeof(i64));
  }

  void operator()(const float* tile, i64 stride, Range rows, i64 row_step, Range units) {
    const TilePlace place{.tile = const_cast<float*>(tile),
                          .stride = stride,
                          .first_row = rows.first,
                          .row_step = row_step,
                          .rows = rows.count,
                          .first_unit = units.first,
                          .units = units.count};
    __builtin_memcpy(arguments_ + 1, &place, sizeof place);
    callback_.kernel(arguments_, 0, 1);
  }

 private:
  const Callback& callback_;
  i64 arguments_[kMaxCallbackArguments];
};
