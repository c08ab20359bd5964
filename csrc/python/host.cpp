#include "host.h"

#include <bit>
#include <chrono>

#include "cuda.h"
#include "label.h"
#include "tensor.h"

namespace pycompile {
namespace {

PyObject* returned_tensor(PyObject* object) {
  if (!Tensor::is_tensor(object))
    throw std::runtime_error(std::string("an operator returned ") + Py_TYPE(object)->tp_name + " in place of a tensor");
  return object;
}

[[noreturn]] void throw_broken_promise() {
  throw std::runtime_error("an operator's result does not have the shape or dtype that its rule promised");
}

// Strides can be put right with a copy. Anything else that differs from the promise is an error.
bool has_strides(const Tensor& tensor, Layout promised, ElementType dtype) {
  const Layout actual = tensor.layout();
  if (tensor.dtype() != dtype.code ||
      !std::equal(actual.sizes, actual.sizes + actual.rank, promised.sizes, promised.sizes + promised.rank))
    throw_broken_promise();
  for (int64_t dim = 0; dim < actual.rank; ++dim)
    if (actual.sizes[dim] > 1 && actual.strides[dim] != promised.strides[dim]) return false;
  return true;
}

bool starts_within(const Tensor& tensor, const Tensor& other, int64_t bytes) {
  const int64_t distance = reinterpret_cast<int64_t>(tensor.data()) - reinterpret_cast<int64_t>(other.data());
  return distance >= 0 && distance < bytes;
}

}  // namespace

PythonHost::~PythonHost() {
  if (had_grad_) set_grad_enabled(true);
}

// Gradients are switched off only at the first step that autograd could notice, as many plans have none.
void PythonHost::disable_grad() {
  if (had_grad_) return;
  had_grad_ = grad_enabled();
  if (had_grad_) set_grad_enabled(false);
}

py::object PythonHost::object_for(const Operand& operand, const int64_t* integers) {
  if (operand.kind == Operand::kValue) return py::reinterpret_borrow<py::object>(values_[operand.number]);
  if (operand.kind == Operand::kConstant) return constants_[operand.number];
  if (operand.kind == Operand::kInt) return py::int_(integers[operand.number]);
  py::list items(operand.items.size());
  for (size_t index = 0; index < operand.items.size(); ++index)
    PyList_SET_ITEM(items.ptr(), index, object_for(operand.items[index], integers).release().ptr());
  return items;
}

int64_t PythonHost::thread_count() { return pycompile::thread_count(); }

void PythonHost::run_parallel(Region& region, int64_t threads) {
  py::gil_scoped_release unlocked;
  if (threads == 1) return region.run(0, 1);
  auto share = [](void* data) { static_cast<Region*>(data)->run(openmp().thread(), openmp().count()); };
  openmp().parallel(share, &region, threads, 0);
}

int64_t PythonHost::read_number(Value number) {
  PyObject* object = values_[number];
  if (!PyLong_Check(object) && PyFloat_Check(object)) return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object));
  return py::handle(object).cast<int64_t>();
}

// Some tensors, such as the zeros of forward-mode autograd, have elements but no memory.
void* PythonHost::read_address(Value value) {
  Tensor tensor(values_[value]);
  if (char* data = tensor.data()) return data;
  const Layout layout = tensor.layout();
  if (!std::count(layout.sizes, layout.sizes + layout.rank, 0)) throw std::runtime_error("a tensor has no memory");
  return nullptr;
}

void PythonHost::load_constant(Value result, Constant tensor) { values_.set(result, constants_[tensor]); }

void PythonHost::allocate(Value result, ElementType dtype, Device device, Layout layout) {
  values_.set(result, Tensor::allocate(layout, dtype.code, device));
}

void PythonHost::view(Value result, Value base, int64_t offset, Layout layout) {
  disable_grad();
  values_.set(result, Tensor(values_[base]).view(layout, offset));
}

void PythonHost::draw_seed(Value result, Device device) { values_.set(result, functions_.draw_seed(device)); }

void PythonHost::copy_into(Value target, Value source) {
  disable_grad();
  static PyObject* const name = PyUnicode_InternFromString("copy_");  // interned, for the type's method cache
  own(PyObject_CallMethodOneArg(values_[target], name, values_[source]));
}

void PythonHost::release(Value value) { Py_CLEAR(values_[value]); }

// The count is read here because inside a Python function it would include references that vary with the version.
bool PythonHost::is_unshared(Value tensor) {
  return Py_REFCNT(values_[tensor]) == 1 && functions_.owns_storage(py::handle(values_[tensor])).cast<bool>();
}

void PythonHost::bump_versions(std::span<const Value> tensors) {
  py::list objects;
  for (Value tensor : tensors) objects.append(py::handle(values_[tensor]));
  functions_.bump_versions(objects);
}

// Serial kernels keep the GIL, so other threads get their turn here too.
void PythonHost::poll_interrupts() {
  static thread_local auto last = std::chrono::steady_clock::now();
  if (std::chrono::steady_clock::now() - last < std::chrono::milliseconds(10)) return;
  PyEval_RestoreThread(PyEval_SaveThread());
  last = std::chrono::steady_clock::now();
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

bool PythonHost::is_profiling() { return Label::is_wanted(); }

void PythonHost::profile(Constant name, const std::function<void()>& launch) {
  Label label(constants_[name]);
  launch();
}

void PythonHost::wrap(Value result, void* memory, ElementType dtype, Layout layout) {
  values_.set(result, Tensor::over(memory, layout, dtype.code));
}

void PythonHost::call_torch(const CallTorch& step, const int64_t* integers) {
  disable_grad();
  const size_t count = step.arguments.size();
  Registers objects(count);
  for (size_t index = 0; index < count; ++index) objects.set(index, object_for(step.arguments[index], integers));
  PyObject* keywords = constants_[step.keywords].ptr();
  const size_t named = PyTuple_GET_SIZE(keywords);
  values_.set(step.result, own(PyObject_Vectorcall(constants_[step.function].ptr(), objects.begin(), count - named,
                                                   named ? keywords : nullptr)));
}

void PythonHost::launch_triton(const LaunchTriton& step, const int64_t* integers) {
  if (integers[step.programs.at(0)] <= 0) return;
  auto read = [&](Int number) { return integers[number]; };
  Scratch<int64_t> words(step.arguments.size());
  std::ranges::transform(step.arguments, words.begin(), read);
  const std::span<const int64_t> arguments(words.begin(), words.end());

  const py::object& launcher = constants_[step.kernel];
  auto& kernel = launcher.cast<CudaKernel&>();
  const CudaKernel::Variant variant = kernel.variant_for(arguments, integers[step.largest_index]);
  // A copy, since the launch gives up the GIL.
  if (const CudaKernel::Code code = kernel[variant]; code.function)
    return launch_on_current_stream(code.function, integers[step.programs.at(code.configuration)], arguments);

  std::vector<int64_t> programs(step.programs.size());
  std::ranges::transform(step.programs, programs.begin(), read);
  launcher.attr("missed")(variant.is_aligned, variant.is_wide, programs, std::vector(words.begin(), words.end()));
}

void PythonHost::get_item(const GetItem& step) {
  values_.set(step.result, own(PySequence_GetItem(values_[step.sequence], step.position)));
}

int64_t PythonHost::read_size(Value value, int32_t dim) {
  Tensor tensor(returned_tensor(values_[value]));
  const Layout layout = tensor.layout();
  if (dim >= layout.rank) throw_broken_promise();
  return layout.sizes[dim];
}

void PythonHost::expect(const Expect& step, Layout layout, const int64_t* integers) {
  const auto object = py::reinterpret_borrow<py::object>(returned_tensor(values_[step.tensor]));
  const Tensor tensor(object.ptr());
  auto is_aliased = [&](Extent other) {
    return starts_within(tensor, Tensor(values_[other.tensor]), integers[other.bytes]);
  };
  if (has_strides(tensor, layout, step.dtype) && std::ranges::none_of(step.apart_from, is_aliased)) return;
  disable_grad();
  values_.set(step.tensor, Tensor::allocate(layout, step.dtype.code, tensor.device()).attr("copy_")(object));
}

}  // namespace pycompile
