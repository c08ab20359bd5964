// The PEP 523 hook, and the table of compiled variants that it consults.
//
// While a hook is installed, every Python call in the process uses the C stack. So `call` installs it for just one
// frame: the hook takes the arguments that CPython has bound, removes itself, and runs compiled code in their place.
// `watch` keeps it on for the length of a call, to find the modules that are called in there. So does an observer.
#include <pthread.h>

#include <optional>
#include <utility>

#include "guards.h"
#include "label.h"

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
PyObject *forward_name, *module_call_name, *disable_marker;  // interned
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
  Request* outer;
};
Request* waiting;
_PyFrameEvalFunction displaced_hook;  // by the first of those that are waiting

// A thread's innermost `call` or `watch`.
struct Scope {
  PyObject* owner;  // the variants or the watcher
  bool is_watch;
};
thread_local Scope innermost;
int watching_threads;
// Below this many frames that the hook has passed on, it stays off, and calls no longer use the C stack.
constexpr int kMaxWatchedDepth = 200;
thread_local int watched_depth;
int deep_threads;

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

void set_hook(PyThreadState* thread, _PyFrameEvalFunction function) {
  _PyInterpreterState_SetEvalFrameFunc(thread->interp, function);
}

// What is to be installed while no request is waiting. Another's hook, such as a debugger's, stays.
_PyFrameEvalFunction resting_hook(_PyFrameEvalFunction present) {
  if (present != hook && present != _PyEval_EvalFrameDefault) return present;
  return (watching_threads > 0 || Label::is_observed()) && !deep_threads ? hook : _PyEval_EvalFrameDefault;
}

void update_hook(PyThreadState* thread) {
  if (!waiting) set_hook(thread, resting_hook(_PyInterpreterState_GetEvalFrameFunc(thread->interp)));
}

void withdraw(Request* request) {
  for (Request** link = &waiting; *link; link = &(*link)->outer) {
    if (*link != request) continue;
    *link = request->outer;
    if (!waiting) set_hook(request->thread, resting_hook(displaced_hook));
    return;
  }
}

Scope exchange_scope(PyThreadState* thread, Scope next) {
  const Scope before = std::exchange(innermost, next);
  if (next.is_watch != before.is_watch) {
    watching_threads += next.is_watch - before.is_watch;
    update_hook(thread);
  }
  return before;
}

// Each scope holds a reference, since greenlets may leave them in any order.
template <class Body>
PyObject* within(PyThreadState* thread, Scope scope, Body body) {
  Py_XINCREF(scope.owner);
  const Scope outer = exchange_scope(thread, scope);
  PyObject* result = body();
  Py_XDECREF(exchange_scope(thread, outer).owner);
  return result;
}

// The first argument of a frame that may be a module's call, or null.
PyObject* called_module(_PyInterpreterFrame* frame) {
  auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(function_of(frame)));
  const bool is_named_so = code->co_name == forward_name || code->co_name == module_call_name;
  const bool suspends = code->co_flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR);
  return is_named_so && code->co_argcount && !suspends ? object_in(frame->localsplus[0]) : nullptr;
}

// Tells the observer, if there is one, that `body` runs the subject: a frame's variants, or a module.
template <class Body>
PyObject* observed(PyObject* subject, std::span<PyObject* const> arguments, Body body) {
  if (!subject || !Label::is_observed()) return body();
  std::optional<Label> label;
  try {
    label.emplace(subject, arguments);
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("pycompile's observer");
  }
  return body();
}

// Runs compiled code in the frame's place, or else hands the frame to `evaluate`.
PyObject* replace(PyThreadState* thread, _PyInterpreterFrame* frame, py::handle variants,
                  _PyFrameEvalFunction evaluate) {
  PyObject* function = function_of(frame);
  auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(function));
  size_t count = code->co_argcount + code->co_kwonlyargcount + !!(code->co_flags & CO_VARARGS) +
                 !!(code->co_flags & CO_VARKEYWORDS);
  Scratch<PyObject*, 8> arguments(count);
  for (size_t slot = 0; slot < count; ++slot) arguments[slot] = object_in(frame->localsplus[slot]);
  auto run = [&] {
    // pybind11's own cast would look the class up each time.
    auto* table = reinterpret_cast<py::detail::instance*>(variants.ptr())->get_value_and_holder().value_ptr<Variants>();
    py::object outcome = table->dispatch(function, arguments.begin(), count);
    if (outcome) return outcome;
    py::tuple values(count);
    for (size_t slot = 0; slot < count; ++slot) values[slot] = py::handle(arguments[slot]);
    return variants.attr("missed")(py::handle(function), values);
  };
  PyObject* result = observed(variants.ptr(), {arguments.begin(), count}, [&] { return for_python(run); });
  if (result == run_in_eager) {
    Py_DECREF(result);
    return evaluate(thread, frame, 0);
  }
  discard(thread, frame);
  return result;
}

// Not to the displaced hook, which may have been installed again on top of this one, and would hand the frame back.
PyObject* pass_on(PyThreadState* thread, _PyInterpreterFrame* frame, int throwing) {
  const bool is_deep = ++watched_depth == kMaxWatchedDepth;
  if (is_deep) ++deep_threads, update_hook(thread);
  PyObject* result = observed(throwing ? nullptr : called_module(frame), {},
                              [&] { return _PyEval_EvalFrameDefault(thread, frame, throwing); });
  if (is_deep) --deep_threads, update_hook(thread);
  --watched_depth;
  return result;
}

// Runs a frame in a watch. For a module's call, the watcher gives the variants, or None to leave it as it is.
PyObject* watched(PyThreadState* thread, _PyInterpreterFrame* frame) {
  PyObject* markers = reinterpret_cast<PyFunctionObject*>(function_of(frame))->func_dict;
  if (markers && PyDict_GetItem(markers, disable_marker) == Py_True)
    return within(thread, {innermost.owner}, [&] { return _PyEval_EvalFrameDefault(thread, frame, 0); });
  PyObject* module = called_module(frame);
  if (!module) return pass_on(thread, frame, 0);
  PyObject* watcher = innermost.owner;
  PyObject* variants = within(thread, {}, [&] { return PyObject_CallOneArg(watcher, module); });
  if (!variants) return discard(thread, frame), nullptr;
  const auto owner = py::reinterpret_steal<py::object>(variants);
  if (!PyObject_TypeCheck(variants, variants_class)) return pass_on(thread, frame, 0);
  return within(thread, {variants}, [&] { return replace(thread, frame, variants, _PyEval_EvalFrameDefault); });
}

PyObject* hook(PyThreadState* thread, _PyInterpreterFrame* frame, int throwing) {
  if (throwing) return pass_on(thread, frame, throwing);
  Request* request = waiting;
  while (request && (request->thread != thread || request->function != function_of(frame))) request = request->outer;
  // Any other frame is in a watch, on another thread, or in a finalizer that ran while arguments were being bound.
  if (!request) return innermost.is_watch && !forced_eager ? watched(thread, frame) : pass_on(thread, frame, 0);
  withdraw(request);
  return replace(thread, frame, request->variants, displaced_hook == hook ? _PyEval_EvalFrameDefault : displaced_hook);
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
  return within(thread, {arguments[0]}, [&] {
    if (!waiting) displaced_hook = _PyInterpreterState_GetEvalFrameFunc(thread->interp);
    Request request{arguments[0], arguments[1], thread, waiting};
    waiting = &request;
    set_hook(thread, hook);
    PyObject* result = PyObject_Call(arguments[1], arguments[2], arguments[3]);
    withdraw(&request);  // it is still waiting if the arguments did not bind
    return result;
  });
}

py::object watch(py::handle watcher, py::handle function, const py::tuple& args, const py::dict& kwargs) {
  return own(within(PyThreadState_Get(), {watcher.ptr(), true},
                    [&] { return PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()); }));
}

// A child process has none of its parent's other threads.
void forget_other_threads() {
  watching_threads = innermost.is_watch;
  deep_threads = watched_depth >= kMaxWatchedDepth;
}

PyMethodDef call_definition = {"call", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL,
                               "Calls a Python function with its frame handed to compiled variants."};

}  // namespace

void bind_frame_hook(py::module_& module) {
  module.attr("RUN_IN_EAGER") = py::module_::import("builtins").attr("object")();
  run_in_eager = py::object(module.attr("RUN_IN_EAGER")).release().ptr();
  module.attr("call") = own(PyCFunction_New(&call_definition, nullptr));
  forward_name = PyUnicode_InternFromString("forward");
  module_call_name = PyUnicode_InternFromString("_wrapped_call_impl");
  disable_marker = PyUnicode_InternFromString("_torchdynamo_disable");
  pthread_atfork(nullptr, nullptr, forget_other_threads);
  module.def("watch", watch, "Calls a function, and asks the watcher for the variants of each module called in it.");
  module.def(
      "innermost", [] { return py::reinterpret_borrow<py::object>(innermost.owner ? innermost.owner : Py_None); },
      "The variants or the watcher of this thread's innermost `call` or `watch`, or None.");
  module.def(
      "observe", [](py::object observer) { Label::observe(observer), update_hook(PyThreadState_Get()); },
      "Sets a function, or None. From a label, a frame's variants or a module, and any arguments, it gives a "
      "context manager to run that in.");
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
