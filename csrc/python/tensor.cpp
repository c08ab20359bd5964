#include "tensor.h"

#include <dlfcn.h>

#include <limits>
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
  int32_t (*get_storage_offset)(Handle, int64_t*);
  int32_t (*empty_strided)(int64_t, Sizes, Sizes, int32_t, int32_t, int32_t, Handle*);
  int32_t (*create_tensor_from_blob)(void*, int64_t, Sizes, Sizes, int64_t, int32_t, int32_t, int32_t, Handle*);
  int32_t (*_reinterpret_tensor)(Handle, int64_t, Sizes, Sizes, int64_t, Handle*);
  int32_t (*delete_tensor_object)(Handle);
  size_t (*dtype_element_size)(int32_t);
  int32_t (*layout_strided)();
  int32_t (*device_type_cpu)();
  bool (*grad_mode_is_enabled)();
  void (*grad_mode_set_enabled)(bool);
  int32_t (*get_current_cuda_stream)(int32_t, void**);  // only in a build for CUDA
} shim;

// The official conversions came with torch 2.14. A tensor object also holds its handle just past its header, which
// is much quicker to get at, and is used wherever `attach` finds that it works.
int32_t (*from_pyobject)(void*, Handle*);
int32_t (*to_pyobject)(Handle, void*, void**);
PyObject* (*wrap_variable)(Handle);

// C++ functions that answer what torch's stable C functions do not. Where one is missing, Python is asked.
struct {
  bool (*requires_grad)(const void* implementation);
  bool (*is_neg)(Handle);
  int (*thread_count)();
  bool (*is_inference_mode)();
  int64_t (*dispatch_modes)();
  int64_t (*function_modes)();
  int8_t (*default_dtype)();
  void* library;  // null unless all of them were found
} native;

// The getters of `at::Context` behind `tracing.modes.SETTINGS`.
constexpr const char* kSettings[] = {
    "deterministicAlgorithms", "deterministicAlgorithmsWarnOnly", "deterministicFillUninitializedMemory",
    "userEnabledFlashSDP",     "userEnabledMemEfficientSDP",      "userEnabledMathSDP",
    "userEnabledCuDNNSDP"};
struct {
  const void* context;
  bool (*getters[std::size(kSettings)])(const void* context);
} settings;

constexpr const char* kDispatchKeys = "_ZN3c104impl26raw_local_dispatch_key_setE";
PyObject *tensor_type, *get_requires_grad, *get_is_neg, *get_is_conj, *get_thread_count;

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

bool answer(PyObject* getter, PyObject* tensor) {
  return own(PyCallable_Check(getter) ? PyObject_CallOneArg(getter, tensor)
                                      : Py_TYPE(getter)->tp_descr_get(getter, tensor, nullptr))
      .is(py::handle(Py_True));
}

bool find_settings(void* library) {
  const void* (*global_context)();
  if (!find(library, "_ZN2at13globalContextEv", global_context)) return false;
  settings.context = global_context();
  for (size_t index = 0; index < std::size(kSettings); ++index) {
    const std::string name = kSettings[index];
    if (!find(library, "_ZNK2at7Context" + std::to_string(name.size()) + name + "Ev", settings.getters[index]))
      return false;
  }
  return true;
}

// Whether this thread's arithmetic flushes denormals, which `torch.set_flush_denormal` switches.
bool flushes_denormals() {
#ifdef __x86_64__
  return __builtin_ia32_stmxcsr() & 0x8040;  // the FTZ and DAZ bits. Arithmetic on a denormal would be slow.
#else
  volatile float smallest = std::numeric_limits<float>::min();
  return smallest / 2 == 0;
#endif
}

void find_native(void* library) {
  if (find_settings(library) && find(library, "_ZNK3c1010TensorImpl13requires_gradEv", native.requires_grad) &&
      find(library, "_ZN2at6native6is_negERKNS_6TensorE", native.is_neg) &&
      find(library, "_ZN2at15get_num_threadsEv", native.thread_count) &&
      find(library, "_ZN3c1013InferenceMode10is_enabledEv", native.is_inference_mode) &&
      find(library, "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv", native.dispatch_modes) &&
      find(library, "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv", native.function_modes) &&
      find(library, "_ZN3c1031get_default_dtype_as_scalartypeEv", native.default_dtype) &&
      dlsym(library, kDispatchKeys))
    native.library = library;
  py::module_ torch = py::module_::import("torch");
  auto keep = [](py::object value) { return value.release().ptr(); };
  py::object base = torch.attr("_C").attr("TensorBase");
  tensor_type = keep(base);
  get_requires_grad = keep(base.attr("requires_grad"));
  get_is_neg = keep(base.attr("is_neg"));
  get_is_conj = keep(base.attr("is_conj"));
  get_thread_count = keep(torch.attr("get_num_threads"));
}

bool find_openmp(void* library) {
  return find(library, "GOMP_parallel", runtime.parallel) && find(library, "omp_get_thread_num", runtime.thread) &&
         find(library, "omp_get_num_threads", runtime.count);
}

// `probe` is any tensor. A handle points to a pointer to the tensor's implementation.
void attach(const std::string& path, py::handle probe) {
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
  FIND(get_storage_offset);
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
  find(library, "aoti_torch_get_current_cuda_stream", shim.get_current_cuda_stream);
  find_native(library);
  if (*reinterpret_cast<uintptr_t*>(probe.ptr() + 1) != probe.attr("_cdata").cast<uintptr_t>() &&
      !find(library, "torch_tensor_from_pyobject", from_pyobject))
    throw std::runtime_error("this torch offers no way to read tensors");
  if (!find(library, "torch_tensor_to_pyobject", to_pyobject) &&
      !find(library, "_Z16THPVariable_WrapRKN2at10TensorBaseE", wrap_variable))
    throw std::runtime_error("this torch offers no way to create tensors");
  // As for torch, a runtime that was preloaded comes first. Taking the other one would make a second pool of threads.
  if (!find_openmp(RTLD_DEFAULT) && !find_openmp(library)) runtime = {};
}

// Whether one of the first `written` tensors shares a range of addresses with any other. With `by_storage`,
// each range starts where the tensor's storage does, so all views of one tensor overlap.
bool overlap(size_t written, bool by_storage, const py::args& tensors) {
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
    int64_t skipped = by_storage ? tensor.storage_offset() : 0, bytes = tensor.element_bytes();
    spans.push_back({tensor.data() - skipped * bytes, tensor.data() + elements * bytes, index < written});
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

Tensor::Tensor(PyObject* object) : object_(object), handle_(object + 1) {
  if (from_pyobject) check(from_pyobject(object, &handle_));
}

Tensor::~Tensor() {
  if (from_pyobject) shim.delete_tensor_object(handle_);
}

bool Tensor::is_strided() const { return get(shim.get_layout, handle_) == shim.layout_strided(); }

bool Tensor::requires_grad() const {
  return native.library ? native.requires_grad(*static_cast<void**>(handle_)) : answer(get_requires_grad, object_);
}

bool Tensor::is_neg() const { return native.library ? native.is_neg(handle_) : answer(get_is_neg, object_); }

bool Tensor::is_conj() const { return answer(get_is_conj, object_); }

int32_t Tensor::dtype() const { return get(shim.get_dtype, handle_); }

int64_t Tensor::element_bytes() const { return shim.dtype_element_size(dtype()); }

int32_t Tensor::device() const {
  return get(shim.get_device_type, handle_) * 1024 + get(shim.get_device_index, handle_);
}

Layout Tensor::layout() const {
  return {get(shim.get_dim, handle_), get(shim.get_sizes, handle_), get(shim.get_strides, handle_)};
}

int64_t Tensor::storage_offset() const { return get(shim.get_storage_offset, handle_); }

char* Tensor::data() const { return static_cast<char*>(get(shim.get_data_ptr, handle_)); }

py::object Tensor::view(Layout layout, int64_t offset) const {
  Handle result;
  check(shim._reinterpret_tensor(handle_, layout.rank, layout.sizes, layout.strides, offset, &result));
  return to_python(result);
}

bool Tensor::is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type));
}

// An implementation fills up to four cache lines, and its third word points to the storage. If that changes, this only
// fetches something else.
void Tensor::prefetch(std::span<PyObject* const> objects) {
  if (from_pyobject) return;
  auto words_of = [](PyObject* object) { return *reinterpret_cast<void* const* const*>(object + 1); };
  for (PyObject* object : objects)
    for (int word = 0; word < 32; word += 8) __builtin_prefetch(words_of(object) + word);
  for (PyObject* object : objects) __builtin_prefetch(words_of(object)[2]);
}

py::object Tensor::allocate(Layout layout, int32_t dtype, int32_t device) {
  Handle result;
  const int32_t type = (device + 1) / 1024;  // the CPU's index is -1
  if (shim.empty_strided(layout.rank, layout.sizes, layout.strides, dtype, type, device - type * 1024, &result) == 0)
    return to_python(result);
  // That function loses torch's exception, such as `OutOfMemoryError`. Asking again through Python raises it.
  const int64_t size = 0, stride = 1;
  check(shim.empty_strided(1, &size, &stride, dtype, type, device - type * 1024, &result));
  return to_python(result).attr("new_empty_strided")(std::vector(layout.sizes, layout.sizes + layout.rank),
                                                     std::vector(layout.strides, layout.strides + layout.rank));
}

py::object Tensor::over(void* memory, Layout layout, int32_t dtype) {
  Handle result;
  check(shim.create_tensor_from_blob(memory, layout.rank, layout.sizes, layout.strides, 0, dtype,
                                     shim.device_type_cpu(), -1, &result));
  return to_python(result);
}

bool grad_enabled() { return shim.grad_mode_is_enabled(); }

void set_grad_enabled(bool enabled) { shim.grad_mode_set_enabled(enabled); }

int64_t thread_count() {
  if (!runtime.parallel) return 1;
  return native.library ? native.thread_count() : own(PyObject_CallNoArgs(get_thread_count)).cast<int64_t>();
}

void* current_cuda_stream(int32_t device_index) {
  void* stream;
  if (!shim.get_current_cuda_stream || shim.get_current_cuda_stream(device_index, &stream) != 0)
    throw std::runtime_error("torch has no current CUDA stream");
  return stream;
}

Stamp modes_stamp() {
  if (!native.library) return {};
  // The dispatch keys that this thread includes and excludes show autocast, transforms and tracing.
  thread_local const auto* keys = static_cast<const uint64_t*>(dlsym(native.library, kDispatchKeys));
  uint64_t flags = 8 + 4 * flushes_denormals() + 2 * native.is_inference_mode() + grad_enabled();
  for (auto getter : settings.getters) flags = 2 * flags + getter(settings.context);
  return {flags | uint8_t(native.default_dtype()) << 16 | native.dispatch_modes() << 24 | native.function_modes() << 44,
          keys[0], keys[1]};
}

const OpenMP& openmp() { return runtime; }

void bind_tensors(py::module_& module) {
  module.def("attach", attach, "Finds torch's C functions in its loaded Python library.");
  module.def("overlap", overlap);
  module.def(
      "empty_on",
      [](int32_t device) {
        const int64_t size = 0, stride = 1;
        return Tensor::allocate({1, &size, &stride}, /*uint8*/ 0, device);
      },
      "A tensor without elements, on the device with this code.");
  module.def("has_openmp", [] { return runtime.parallel != nullptr; });
  module.def(
      "describe",
      [](py::handle object) {
        Tensor tensor(object.ptr());
        return py::make_tuple(tensor.dtype(), tensor.device(), reinterpret_cast<uintptr_t>(tensor.data()));
      },
      "A tensor's dtype code, device code and address.");
}

}  // namespace pycompile
