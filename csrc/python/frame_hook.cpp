// The PEP 523 hook, and the table of compiled variants that it consults.
//
// While a hook is installed, every Python call in the process uses the C stack. So `call` installs it for just one
// frame: the hook takes the arguments that CPython has bound, removes itself, and runs compiled code in their place.
#include <pthread.h>

#include "guards.h"

#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE

// Exported from 3.13 on. The header that declares it does not compile as C++.
extern "C" void _PyEval_FrameClearAndPop(PyThreadState*, _PyInterpreterFrame*);

namespace pycompile {
namespace {

// What compiled code returns to have its frame evaluated as usual.
PyObject* run_in_eager;
PyTypeObject* variants_class;
bool forced_eager = false;

// The compiled variants of one frame. Python subclasses it to say what happens when none fits.
class Variants {
 public:
  void add(std::shared_ptr<Guards> guards, py::object run, bool is_last_resort) {
    variants_.insert(is_last_resort ? variants_.begin() : variants_.end(), {std::move(guards), std::move(run)});
  }
  void clear() { variants_.clear(); }

  // Runs the newest variant whose guards hold. Null if there is none.
  py::object dispatch(PyObject* function, PyObject* const* values, size_t count) {
    for (size_t index = variants_.size(); index-- > 0;) {
      if (index >= variants_.size()) continue;  // a guard let another thread in, which cleared them
      Variant variant = variants_[index];
      const Guards& guards = *variant.guards;
      if (guards.roots() != count + 1) continue;
      Registers registers(guards.size());
      registers[0] = Py_NewRef(function);
      for (size_t slot = 0; slot < count; ++slot) registers[slot + 1] = Py_NewRef(values[slot]);
      if (!guards.hold(registers)) continue;
      Scratch<PyObject*> arguments(guards.results().size());
      std::transform(guards.results().begin(), guards.results().end(), arguments.begin(),
                     [&](int slot) { return registers[slot]; });
      return own(PyObject_Vectorcall(variant.run.ptr(), arguments.begin(), guards.results().size(), nullptr));
    }
    return py::object();
  }

 private:
  struct Variant {
    std::shared_ptr<Guards> guards;
    py::object run;
  };
  std::vector<Variant> variants_;
};

// The one call that is waiting for its frame. The GIL protects it.
struct Request {
  PyObject* variants;
  PyObject* function;
  PyThreadState* thread;
  _PyFrameEvalFunction previous_hook;
  Request* outer;
};
Request* waiting;

#if PY_VERSION_HEX >= 0x030E0000
// The lowest bit says whether the reference is counted.
PyObject* object_in(_PyStackRef reference) { return reinterpret_cast<PyObject*>(reference.bits & ~uintptr_t(1)); }
#else
PyObject* object_in(PyObject* reference) { return reference; }
#endif

PyObject* function_of(_PyInterpreterFrame* frame) {
#if PY_VERSION_HEX < 0x030C0000
  return reinterpret_cast<PyObject*>(frame->f_func);
#else
  return object_in(frame->f_funcobj);
#endif
}

// Who disposes of a frame that was never evaluated depends on the version.
void discard([[maybe_unused]] PyThreadState* thread, [[maybe_unused]] _PyInterpreterFrame* frame) {
#if PY_VERSION_HEX >= 0x030D0000
  _PyEval_FrameClearAndPop(thread, frame);
#elif PY_VERSION_HEX >= 0x030C0000
  PyObject* pending = PyErr_GetRaisedException();
  PyErr_SetNone(PyExc_GeneratorExit);
  PyThreadState_EnterTracing(thread);
  _PyEval_EvalFrameDefault(thread, frame, 1);
  PyThreadState_LeaveTracing(thread);
  PyErr_SetRaisedException(pending);
#endif
}

PyObject* hook(PyThreadState* thread, _PyInterpreterFrame* frame, int throwing);

void withdraw(Request* request) {
  for (Request** link = &waiting; *link; link = &(*link)->outer) {
    if (*link != request) continue;
    *link = request->outer;
    if (!waiting) _PyInterpreterState_SetEvalFrameFunc(request->thread->interp, request->previous_hook);
    return;
  }
}

PyObject* hook(PyThreadState* thread, _PyInterpreterFrame* frame, int throwing) {
  Request* request = waiting;
  while (request && (request->thread != thread || request->function != function_of(frame))) request = request->outer;
  // Any other frame belongs to a finalizer that ran while arguments were being bound. It does not go to the previous
  // hook, which that finalizer may have installed again on top of this one, and which would hand it back.
  if (!request || throwing) return _PyEval_EvalFrameDefault(thread, frame, throwing);
  withdraw(request);

  auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(request->function));
  size_t count = code->co_argcount + code->co_kwonlyargcount + !!(code->co_flags & CO_VARARGS) +
                 !!(code->co_flags & CO_VARKEYWORDS);
  PyObject* result = for_python([&] {
    py::handle variants(request->variants);
    // pybind11's own cast would look the class up each time.
    auto* table = reinterpret_cast<py::detail::instance*>(variants.ptr())->get_value_and_holder().value_ptr<Variants>();
    Scratch<PyObject*, 8> arguments(count);
    for (size_t slot = 0; slot < count; ++slot) arguments[slot] = object_in(frame->localsplus[slot]);
    py::object outcome = table->dispatch(request->function, arguments.begin(), count);
    if (outcome) return outcome;
    py::tuple values(count);
    for (size_t slot = 0; slot < count; ++slot) values[slot] = py::handle(arguments[slot]);
    return variants.attr("missed")(py::handle(request->function), values);
  });
  if (result == run_in_eager) {
    Py_DECREF(result);
    return request->previous_hook(thread, frame, 0);  // CPython's evaluator, or a hook such as a debugger's
  }
  discard(thread, frame);
  return result;
}

// Unlike plain Python's, calls of compiled code use the C stack, which a high recursion limit would overflow.
bool is_stack_low() {
  thread_local const char* floor = [] {
    pthread_attr_t attributes;
    void* bottom = nullptr;
    size_t size = 0;
    if (pthread_getattr_np(pthread_self(), &attributes) == 0) {
      pthread_attr_getstack(&attributes, &bottom, &size);
      pthread_attr_destroy(&attributes);
    }
    return static_cast<const char*>(bottom) + size / 8;
  }();
  return __builtin_frame_address(0) < floor;
}

// call(variants, function, args, kwargs)
PyObject* call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 4 || !PyObject_TypeCheck(arguments[0], variants_class) || !PyFunction_Check(arguments[1]) ||
      !PyTuple_Check(arguments[2]) || !PyDict_Check(arguments[3])) {
    PyErr_SetString(PyExc_TypeError, "expected variants, a Python function, a tuple and a dict");
    return nullptr;
  }
  if (is_stack_low()) {
    PyErr_SetString(PyExc_RecursionError, "maximum recursion depth exceeded in compiled code");
    return nullptr;
  }
  if (forced_eager) return PyObject_Call(arguments[1], arguments[2], arguments[3]);
  PyThreadState* thread = PyThreadState_Get();
  _PyFrameEvalFunction previous =
      waiting ? waiting->previous_hook : _PyInterpreterState_GetEvalFrameFunc(thread->interp);
  Request request{arguments[0], arguments[1], thread, previous, waiting};
  waiting = &request;
  _PyInterpreterState_SetEvalFrameFunc(thread->interp, hook);
  PyObject* result = PyObject_Call(arguments[1], arguments[2], arguments[3]);
  withdraw(&request);  // it is still waiting if the arguments did not bind
  return result;
}

PyMethodDef call_definition = {"call", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL,
                               "Calls a Python function with its frame handed to compiled variants."};

}  // namespace

void bind_frame_hook(py::module_& module) {
  module.attr("RUN_IN_EAGER") = py::module_::import("builtins").attr("object")();
  run_in_eager = py::object(module.attr("RUN_IN_EAGER")).release().ptr();
  module.attr("call") = own(PyCFunction_New(&call_definition, nullptr));
  module.def("force_eager", [](bool enabled) { forced_eager = enabled; });
  py::class_<Variants>(module, "Variants")
      .def(py::init<>())
      .def("add", &Variants::add)
      .def("clear", &Variants::clear)
      .def("dispatch", [](Variants& variants, py::handle function, const py::tuple& values, py::object otherwise) {
        py::object outcome = variants.dispatch(function.ptr(), PySequence_Fast_ITEMS(values.ptr()), values.size());
        return outcome ? outcome : otherwise(function, values);
      });
  variants_class = reinterpret_cast<PyTypeObject*>(module.attr("Variants").ptr());
}

}  // namespace pycompile
