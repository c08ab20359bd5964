#pragma once

#include <span>

#include "python.h"

namespace pycompile {

// A named range, for an observer if there is one, or else for torch's profiler if that is running.
class Label {
 public:
  // An observer is also given the arguments.
  explicit Label(py::handle name, std::span<PyObject* const> arguments = {}) {
    if (!is_wanted()) return;
    py::list values;
    for (PyObject* value : arguments) values.append(value);
    range_ = observer ? py::handle(observer)(name, values)
                      : py::module_::import("torch._C._profiler").attr("_RecordFunctionFast")(name);
    range_.attr("__enter__")();
  }
  Label(const Label&) = delete;
  ~Label() {
    if (!range_) return;
    py::error_scope pending;
    Py_XDECREF(PyObject_CallMethod(range_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  }

  static bool is_observed() { return observer; }
  static bool is_wanted() { return observer || PyDict_GetItem(profiler_globals, flag_name) == Py_True; }

  // Must be called before the first label is made.
  static void find_profiler() {
    flag_name = PyUnicode_InternFromString("_is_profiler_enabled");
    profiler_globals = PyModule_GetDict(py::module_::import("torch.autograd.profiler").ptr());
  }

  static void observe(py::object function) {
    Py_XSETREF(observer, function.is_none() ? nullptr : function.release().ptr());
  }

 private:
  static inline PyObject *profiler_globals, *flag_name, *observer;
  py::object range_;
};

}  // namespace pycompile
