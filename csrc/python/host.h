// The host of a plan inside Python: values are Python objects, tensors are torch's, and so are the threads.
#pragma once

#include <vector>

#include "../runtime/host.h"
#include "python.h"

namespace pycompile {

// The Python functions behind some of the steps. `pycompile.runtime.executable` supplies them.
struct HostFunctions {
  py::object draw_seed;
  py::object bump_versions;
  py::object owns_storage;
};

class PythonHost final : public Host, public TorchHost {
 public:
  PythonHost(size_t value_count, const std::vector<py::object>& constants, const HostFunctions& functions)
      : values_(value_count), constants_(constants), functions_(functions) {}
  ~PythonHost();

  void set(Value value, PyObject* object) { values_[value] = Py_NewRef(object); }
  py::object object_for(const Operand& operand, const int64_t* integers);

  int64_t thread_count() override;
  void run_parallel(Region& region, int64_t threads) override;
  int64_t read_number(Value number) override;
  void* read_address(Value tensor) override;
  void load_constant(Value result, Constant tensor) override;
  void allocate(Value result, ElementType dtype, Device device, Layout layout) override;
  void view(Value result, Value base, int64_t offset, Layout layout) override;
  void draw_seed(Value result, Device device) override;
  void copy_into(Value target, Value source) override;
  void release(Value value) override;
  bool is_unshared(Value tensor) override;
  void bump_versions(std::span<const Value> tensors) override;
  void poll_interrupts() override;
  bool is_profiling() override;
  void profile(Constant label, const std::function<void()>& launch) override;

  void wrap(Value result, void* memory, ElementType dtype, Layout layout) override;
  void call_torch(const CallTorch& step, const int64_t* integers) override;
  void launch_triton(const LaunchTriton& step, const int64_t* integers) override;
  void get_item(const GetItem& step) override;
  int64_t read_size(Value tensor, int32_t dim) override;
  void expect(const Expect& step, Layout layout, const int64_t* integers) override;

 private:
  void disable_grad();

  Registers values_;
  const std::vector<py::object>& constants_;
  const HostFunctions& functions_;
  bool had_grad_ = false;
};

}  // namespace pycompile
