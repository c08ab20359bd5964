// Small helpers over the raw C API, which the per-call paths use in place of pybind11.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstddef>

#include "../runtime/scratch.h"

namespace py = pybind11;

namespace pycompile {

// Takes a new reference, and throws if the call that should have made it failed.
inline py::object own(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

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
void bind_cuda(py::module_& module);
void bind_plans(py::module_& module);
void bind_appends(py::module_& module);

}  // namespace pycompile
