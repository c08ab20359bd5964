// Tensors, through torch's stable C functions. They are looked up at run time, so nothing links against libtorch.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "../runtime/layout.h"
#include "python.h"

namespace pycompile {

// A borrowed view of a `torch.Tensor`.
class Tensor {
 public:
  explicit Tensor(PyObject* object);
  Tensor(const Tensor&) = delete;
  ~Tensor();

  bool is_strided() const;
  bool requires_grad() const;
  bool is_neg() const;
  bool is_conj() const;
  int32_t dtype() const;
  int64_t element_bytes() const;
  int32_t device() const;  // type and index in one number
  Layout layout() const;
  int64_t storage_offset() const;
  char* data() const;
  py::object view(Layout layout, int64_t offset) const;

  static bool is_tensor(PyObject* object);
  static void prefetch(std::span<PyObject* const> objects);  // their metadata
  static py::object allocate(Layout layout, int32_t dtype, int32_t device);
  static py::object over(void* memory, Layout layout, int32_t dtype);

 private:
  PyObject* object_;
  void* handle_;
};

bool grad_enabled();
void set_grad_enabled(bool enabled);
int64_t thread_count();
void* current_cuda_stream(int32_t device_index);

// Equal stamps mean equal states. A first word of zero means that the state is unknown.
using Stamp = std::array<uint64_t, 3>;
// Of all that `tracing.modes.STAMPED_MODES` asks.
Stamp modes_stamp();

// torch's own OpenMP runtime, so that kernels share its threads.
struct OpenMP {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
  int (*thread)();
  int (*count)();
};
const OpenMP& openmp();

}  // namespace pycompile
