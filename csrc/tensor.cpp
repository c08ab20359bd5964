#include "tensor.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace pycompile {
namespace {

using Handle = void*;
using Sizes = const int64_t*;

struct {
  int32_t (*get_dim)(Handle, int64_t*);
  int32_t (*get_sizes)(Handle, Sizes*);
  int32_t (*get_strides)(Handle, Sizes*);
  int32_t (*get_dtype)(Handle, int32_t*);
  int32_t (*get_layout)(Handle, int32_t*);
  int32_t (*get_device_type)(Handle, int32_t*);
  int32_t (*get_device_index)(Handle, int32_t*);
  int32_t (*get_data_ptr)(Handle, void**);
  int32_t (*empty_strided)(int64_t, Sizes, Sizes, int32_t, int32_t, int32_t, Handle*);
  int32_t (*create_tensor_from_blob)(void*, int64_t, Sizes, Sizes, int64_t, int32_t, int32_t, int32_t, Handle*);
  int32_t (*_reinterpret_tensor)(Handle, int64_t, Sizes, Sizes, int64_t, Handle*);
  int32_t (*delete_tensor_object)(Handle);
  size_t (*dtype_element_size)(int32_t);
  int32_t (*layout_strided)();
  int32_t (*device_type_cpu)();
  bool (*grad_mode_is_enabled)();
  void (*grad_mode_set_enabled)(bool);
} shim;

// The official conversions came with torch 2.14. Before it, a tensor object holds its handle just past its header.
int32_t (*from_pyobject)(void*, Handle*);
int32_t (*to_pyobject)(Handle, void*, void**);
PyObject* (*wrap_variable)(Handle);
OpenMP runtime;

template <class Function>
bool find(void* library, const std::string& name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name.c_str()));
  return function != nullptr;
}

void check(int32_t status) {
  if (status != 0) throw std::runtime_error("torch could not read or create a tensor");
}

template <class T>
T get(int32_t (*getter)(Handle, T*), Handle handle) {
  T value;
  check(getter(handle, &value));
  return value;
}

py::object to_python(Handle handle) {
  void* object = nullptr;
  if (to_pyobject)
    to_pyobject(handle, nullptr, &object);
  else
    object = wrap_variable(handle);
  shim.delete_tensor_object(handle);
  if (!object && !PyErr_Occurred()) check(1);
  return own(static_cast<PyObject*>(object));
}

void attach(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) throw std::runtime_error(path + " is not loaded");
#define FIND(name) \
  if (!find(library, "aoti_torch_" #name, shim.name)) throw std::runtime_error("this torch lacks aoti_torch_" #name)
  FIND(get_dim);
  FIND(get_sizes);
  FIND(get_strides);
  FIND(get_dtype);
  FIND(get_layout);
  FIND(get_device_type);
  FIND(get_device_index);
  FIND(get_data_ptr);
  FIND(empty_strided);
  FIND(create_tensor_from_blob);
  FIND(_reinterpret_tensor);
  FIND(delete_tensor_object);
  FIND(dtype_element_size);
  FIND(layout_strided);
  FIND(device_type_cpu);
  FIND(grad_mode_is_enabled);
  FIND(grad_mode_set_enabled);
#undef FIND
  find(library, "torch_tensor_from_pyobject", from_pyobject);
  if (!find(library, "torch_tensor_to_pyobject", to_pyobject) &&
      !find(library, "_Z16THPVariable_WrapRKN2at10TensorBaseE", wrap_variable))
    throw std::runtime_error("this torch offers no way to create tensors");
  if (!(find(library, "GOMP_parallel", runtime.parallel) && find(library, "omp_get_thread_num", runtime.thread) &&
        find(library, "omp_get_num_threads", runtime.count)))
    runtime = {};
}

// Whether one of the first `written` tensors shares a range of addresses with any other.
bool overlap(size_t written, const py::args& tensors) {
  struct Span {
    char *first, *end;
    bool is_written;
  };
  std::vector<Span> spans;
  for (size_t index = 0; index < tensors.size(); ++index) {
    Tensor tensor(tensors[index].ptr());
    auto [rank, sizes, strides] = tensor.layout();
    if (std::count(sizes, sizes + rank, 0)) continue;
    int64_t elements = 1;
    for (int64_t dim = 0; dim < rank; ++dim) elements += (sizes[dim] - 1) * strides[dim];
    spans.push_back(
        {tensor.data(), tensor.data() + elements * shim.dtype_element_size(tensor.dtype()), index < written});
  }
  std::sort(spans.begin(), spans.end(), [](const Span& a, const Span& b) { return a.first < b.first; });
  char *any_end = nullptr, *written_end = nullptr;
  for (const Span& span : spans) {
    if (span.first < (span.is_written ? any_end : written_end)) return true;
    any_end = std::max(any_end, span.end);
    if (span.is_written) written_end = std::max(written_end, span.end);
  }
  return false;
}

}  // namespace

Tensor::Tensor(PyObject* object) : handle_(object + 1) {
  if (from_pyobject) check(from_pyobject(object, &handle_));
}

Tensor::~Tensor() {
  if (from_pyobject) shim.delete_tensor_object(handle_);
}

bool Tensor::is_strided() const { return get(shim.get_layout, handle_) == shim.layout_strided(); }

int32_t Tensor::dtype() const { return get(shim.get_dtype, handle_); }

int32_t Tensor::device() const {
  return get(shim.get_device_type, handle_) * 1024 + get(shim.get_device_index, handle_);
}

Layout Tensor::layout() const {
  return {get(shim.get_dim, handle_), get(shim.get_sizes, handle_), get(shim.get_strides, handle_)};
}

char* Tensor::data() const { return static_cast<char*>(get(shim.get_data_ptr, handle_)); }

py::object Tensor::view(Layout layout, int64_t offset) const {
  Handle result;
  check(shim._reinterpret_tensor(handle_, layout.rank, layout.sizes, layout.strides, offset, &result));
  return to_python(result);
}

py::object Tensor::allocate(Layout layout, int32_t dtype) {
  Handle result;
  check(shim.empty_strided(layout.rank, layout.sizes, layout.strides, dtype, shim.device_type_cpu(), -1, &result));
  return to_python(result);
}

py::object Tensor::over(void* memory, Layout layout, int32_t dtype) {
  Handle result;
  check(shim.create_tensor_from_blob(memory, layout.rank, layout.sizes, layout.strides, 0, dtype,
                                     shim.device_type_cpu(), -1, &result));
  return to_python(result);
}

bool grad_enabled() { return shim.grad_mode_is_enabled(); }

void set_grad_enabled(bool enabled) { shim.grad_mode_set_enabled(enabled); }

const OpenMP& openmp() { return runtime; }

void bind_tensors(py::module_& module) {
  module.def("attach", attach, "Finds torch's C functions in its loaded Python library.");
  module.def("overlap", overlap);
  module.def(
      "describe",
      [](py::handle object) {
        Tensor tensor(object.ptr());
        return py::make_tuple(tensor.dtype(), tensor.device(), reinterpret_cast<uintptr_t>(tensor.data()));
      },
      "A tensor's dtype code, device code and address.");
}

}  // namespace pycompile
