// Appends in place: a tensor that is about to be replaced by a longer one hands its storage on to it.
//
// Two checks show that nothing else can see the old tensor. The guards count Python's references (`donated`), and the
// plan counts torch's (`extended`).
#include <cstring>

#include "tensor.h"

namespace pycompile {
namespace {

constexpr int64_t kMinBytesForRoom = 32 << 10;  // a smaller tensor is copied, and so keeps eager's strides
constexpr int64_t kLengthPerSpare = 8;          // each element is then copied this often as the tensor grows
constexpr int64_t kMinParallelBytes = 128 << 10;

py::object call(py::handle function, py::handle argument) {
  return own(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

// Finds out from torch who shares a tensor's memory.
class Ownership {
 public:
  bool has_weak_references(py::handle tensor) const { return call(weak_references_, tensor).cast<int64_t>() != 0; }

  // The bytes of a storage that only this tensor can reach, or else 0. One whose memory is NumPy's or another
  // library's is not resizable.
  int64_t private_bytes(py::handle tensor) const {
    const py::object storage = call(storage_of_, tensor);
    const bool is_private = holders(tensor, storage) == fewest_holders_ && call(resizable_, storage).cast<bool>() &&
                            !call(is_shared_, storage).cast<bool>();
    return is_private ? call(byte_count_, storage).cast<int64_t>() : 0;
  }

 private:
  int64_t holders(py::handle tensor, py::handle storage) const {
    return call(tensor_uses_, tensor).cast<int64_t>() + Py_REFCNT(storage.ptr()) +
           call(storage_uses_, storage.attr(address_name_)).cast<int64_t>();
  }

  // What torch's own objects add to the counts differs between its releases.
  int64_t holders_of_a_new_tensor() const {
    const int64_t one = 1;
    const py::object tensor = Tensor::allocate({1, &one, &one}, /*uint8*/ 0, /*cpu*/ -1);
    return holders(tensor, call(storage_of_, tensor));
  }

  const py::object torch_ = py::module_::import("torch._C");
  const py::object weak_references_ = py::module_::import("weakref").attr("getweakrefcount");
  const py::object storage_of_ = torch_.attr("TensorBase").attr("untyped_storage");
  const py::object tensor_uses_ = torch_.attr("TensorBase").attr("_use_count");
  const py::object storage_uses_ = torch_.attr("_storage_Use_Count");
  const py::object resizable_ = torch_.attr("StorageBase").attr("resizable");
  const py::object is_shared_ = torch_.attr("StorageBase").attr("is_shared");  // with other processes, or a file
  const py::object byte_count_ = torch_.attr("StorageBase").attr("nbytes");
  const py::object address_name_ = own(PyUnicode_InternFromString("_cdata"));
  const int64_t fewest_holders_ = holders_of_a_new_tensor();
};

const Ownership& ownership() {
  static const Ownership* known;  // the GIL protects it
  if (!known) known = new Ownership;
  return *known;
}

// A tensor as blocks of `length` rows, which begin `capacity` rows apart. The dimension that grows counts the rows.
class Blocks {
 public:
  Blocks(Layout shape, int64_t dim) : rank_(shape.rank), dim_(dim), numbers_(2 * shape.rank) {
    std::copy_n(shape.sizes, rank_, numbers_.begin());
    for (int64_t at = 0; at < rank_; ++at)
      if (at != dim) (at < dim ? count : row_elements) *= shape.sizes[at];
  }

  // Valid until the next call.
  Layout layout(int64_t length, int64_t capacity) {
    int64_t *sizes = numbers_.begin(), *strides = sizes + rank_;
    sizes[dim_] = length;
    for (int64_t at = rank_ - 1, step = 1; at >= 0; --at) {
      strides[at] = step;
      step *= at == dim_ ? capacity : sizes[at];
    }
    return {rank_, sizes, strides};
  }

  // The capacity with which `actual` is such a layout, or else 0.
  int64_t capacity_of(Layout actual) {
    int64_t capacity = actual.sizes[dim_];
    for (int64_t at = 0; at < dim_; ++at)
      if (actual.sizes[at] > 1) capacity = actual.strides[at] / row_elements;
    const Layout wanted = layout(actual.sizes[dim_], capacity);
    for (int64_t at = 0; at < rank_; ++at)
      if (actual.sizes[at] > 1 && actual.strides[at] != wanted.strides[at]) return 0;
    return capacity;
  }

  int64_t count = 1, row_elements = 1;

 private:
  const int64_t rank_, dim_;
  Scratch<int64_t, 16> numbers_;
};

py::object extended(py::handle object, int64_t dim, int64_t length) {
  const Tensor old(object.ptr());
  const Layout layout = old.layout();
  Blocks blocks(layout, dim);
  const int64_t row_bytes = blocks.row_elements * old.element_bytes();
  const int64_t old_length = layout.sizes[dim], old_capacity = blocks.capacity_of(layout);
  const int64_t old_bytes = blocks.count * old_length * row_bytes;
  auto result_in = [&](const Tensor& memory, int64_t capacity) {
    if (blocks.count == 1) capacity = length;  // eager's strides will do
    return py::make_tuple(memory.view(blocks.layout(length, capacity), 0), capacity);
  };

  const int64_t private_bytes = old_bytes < kMinBytesForRoom ? 0 : ownership().private_bytes(object);
  if (old_capacity && old.storage_offset() == 0) {
    const int64_t rows = private_bytes / row_bytes, capacity = blocks.count == 1 ? rows : old_capacity;
    if (length <= capacity && blocks.count * capacity <= rows) return result_in(old, capacity);
  }

  // A program that keeps its old tensors would have no use for room.
  const int64_t capacity = length + (private_bytes ? length / kLengthPerSpare : 0);
  const py::object whole = Tensor::allocate(blocks.layout(capacity, capacity), old.dtype(), old.device());
  const Tensor memory(whole.ptr());
  const bool copies_serially = old_capacity && old_bytes < kMinParallelBytes;
  if (!copies_serially) memory.view(blocks.layout(old_length, capacity), 0).attr("copy_")(object);
  char *from = old.data(), *to = memory.data();
  for (int64_t block = 0; block < blocks.count; ++block, from += old_capacity * row_bytes, to += capacity * row_bytes) {
    if (copies_serially) std::memcpy(to, from, old_length * row_bytes);
    std::memset(to + length * row_bytes, 0, (capacity - length) * row_bytes);  // a pickle holds the room too
  }
  return capacity == length ? py::tuple(py::make_tuple(whole, capacity)) : py::tuple(result_in(memory, capacity));
}

PyObject* call_extended(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return for_python([&] {
    if (count != 3 || !Tensor::is_tensor(arguments[0]))
      throw std::invalid_argument("expected a tensor, a dimension and a length");
    return extended(arguments[0], py::handle(arguments[1]).cast<int64_t>(), py::handle(arguments[2]).cast<int64_t>());
  });
}

// The two references are the guards' register, and the place that the frame will overwrite.
PyObject* call_donated(PyObject*, PyObject* object) {
  return for_python([&] {
    if (!Tensor::is_tensor(object)) throw std::invalid_argument("expected a tensor");
    if (Py_REFCNT(object) == 2 && !ownership().has_weak_references(object))
      return py::reinterpret_borrow<py::object>(object);
    const Tensor tensor(object);
    return tensor.view(tensor.layout(), 0);
  });
}

PyMethodDef definitions[] = {
    {"extended", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_extended)), METH_FASTCALL,
     "A tensor of this length along a dimension that begins with the given one, which must not be empty, and its "
     "capacity: the length of a contiguous tensor with its strides. It takes over a storage that nothing else shares."},
    {"donated", call_donated, METH_O,
     "For the guards to call: the tensor itself if nothing else refers to it, or else an alias, which shares its "
     "storage."},
    {}};

}  // namespace

void bind_appends(py::module_& module) {
  if (PyModule_AddFunctions(module.ptr(), definitions) != 0) throw py::error_already_set();
}

}  // namespace pycompile
