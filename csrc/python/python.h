// Small helpers over the raw C API, which the per-call paths use in place of pybind11.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstddef>
#include <memory>

namespace py = pybind11;

namespace pycompile {

// Takes a new reference, and throws if the call that should have made it failed.
inline py::object own(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Working space for one call: zeroed, and on the stack while it is small.
template <class T, size_t OnStack = 64>
class Scratch {
 public:
  explicit Scratch(size_t size) : size_(size), heap_(size > OnStack ? new T[size] : nullptr) {
    data_ = heap_ ? heap_.get() : stack_;
    std::fill_n(data_, size, T{});
  }
  Scratch(const Scratch&) = delete;
  T& operator[](size_t index) { return data_[index]; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }

 private:
  size_t size_;
  std::unique_ptr<T[]> heap_;
  T stack_[OnStack];
  T* data_;
};

// Strong references, numbered.
class Registers : public Scratch<PyObject*, 128> {
 public:
  using Scratch::Scratch;
  ~Registers() {
    for (PyObject* value : *this) Py_XDECREF(value);
  }
  void set(size_t index, py::object value) { Py_XSETREF((*this)[index], value.release().ptr()); }
};

// Runs `body` for CPython, which expects null and a pending exception in place of a C++ one.
template <class Body>
PyObject* for_python(Body body) {
  try {
    return body().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

void bind_tensors(py::module_& module);
void bind_guards(py::module_& module);
void bind_frame_hook(py::module_& module);
void bind_plans(py::module_& module);

}  // namespace pycompile
