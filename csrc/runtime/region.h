// A parallel region: launches of kernels and templates that one team of threads runs in order.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <thread>

#include "steps.h"

namespace pycompile {

using KernelFunction = void (*)(int64_t* arguments, int64_t thread, int64_t count);

class Region {
 public:
  // `arguments` holds the values of all the launches' arguments, one launch after another.
  Region(std::span<const Launch> launches, const int64_t* integers, int64_t* arguments)
      : launches_(launches), integers_(integers), arguments_(arguments) {}

  // One thread's share. Each of `count` threads must call it once, and all of them at the same time.
  void run(int thread, int count) {
    int64_t* next = arguments_;
    int64_t expected = 0;
    for (const Launch& launch : launches_) {
      if (count > 1 && launch.waits) barrier(expected += count);
      reinterpret_cast<KernelFunction>(integers_[launch.function])(next, thread, count);
      next += launch.arguments.size();
    }
  }

 private:
  static constexpr int kSpins = 2000;

  // OpenMP's barrier makes a system call each time. Yielding lets a thread that has no core of its own catch up.
  void barrier(int64_t expected) {
    arrivals_.fetch_add(1, std::memory_order_release);
    for (int spins = 0; arrivals_.load(std::memory_order_acquire) < expected; spins += spins < kSpins) {
      if (spins == kSpins) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }

  std::span<const Launch> launches_;
  const int64_t* integers_;
  int64_t* arguments_;
  alignas(64) std::atomic<int64_t> arrivals_ = 0;
};

}  // namespace pycompile
