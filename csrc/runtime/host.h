// What the executor asks of the program that runs a plan. A method that is named like a step does what that step says.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "layout.h"
#include "region.h"
#include "steps.h"

namespace pycompile {

// The owner of one call's value registers, and of the threads.
class Host {
 public:
  virtual int64_t thread_count() = 0;
  // Calls `region.run` on a team of at most `threads` threads, and waits for them.
  virtual void run_parallel(Region& region, int64_t threads) = 0;

  virtual int64_t read_number(Value number) = 0;
  virtual void* read_address(Value tensor) = 0;
  virtual void load_constant(Value result, Constant tensor) = 0;
  virtual void allocate(Value result, ElementType dtype, Device device, Layout layout) = 0;
  virtual void view(Value result, Value base, int64_t offset, Layout layout) = 0;
  virtual void draw_seed(Value result, Device device) = 0;
  virtual void copy_into(Value target, Value source) = 0;
  virtual void release(Value value) = 0;

  // Whether the register is the only way to reach the tensor's memory.
  virtual bool is_unshared(Value) { return false; }
  virtual void bump_versions(std::span<const Value>) {}
  // Called now and then in a loop, which may be endless. It throws to end the plan.
  virtual void poll_interrupts() {}

  // While a host is profiling, each launch is a region of its own, which it gets to run under the launch's label.
  virtual bool is_profiling() { return false; }
  virtual void profile(Constant, const std::function<void()>& launch) { launch(); }

 protected:
  ~Host() = default;
};

// The further duties of a host that has torch. `integers` is the file of integer registers.
class TorchHost {
 public:
  virtual void wrap(Value result, void* memory, ElementType dtype, Layout layout) = 0;
  virtual void call_torch(const CallTorch& step, const int64_t* integers) = 0;
  virtual void launch_triton(const LaunchTriton& step, const int64_t* integers) = 0;
  virtual void get_item(const GetItem& step) = 0;
  virtual int64_t read_size(Value tensor, int32_t dim) = 0;
  virtual void expect(const Expect& step, Layout layout, const int64_t* integers) = 0;

 protected:
  ~TorchHost() = default;
};

}  // namespace pycompile
