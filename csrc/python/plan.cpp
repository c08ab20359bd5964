// Makes a plan into a Python function.
#include "../runtime/executor.h"
#include "host.h"
#include "label.h"

namespace pycompile {
namespace {

// Both outlive the interpreter, and the GIL serializes their uses.
ArenaCache& arenas = *new ArenaCache;
HostFunctions& host_functions = *new HostFunctions;
PyObject *assumption_failed, *final_failure;  // the classes of those exceptions in Python

// Throws the exception that is being handled as the cause of a `FinalFailure`, unless it is one like an interrupt.
[[noreturn]] void throw_as_final() {
  for_python([]() -> py::object { throw; });
  if (PyErr_ExceptionMatches(PyExc_Exception)) py::raise_from(final_failure, "inputs have been written to");
  throw py::error_already_set();
}

struct LoadedPlan {
  Plan plan;
  std::vector<py::object> constants;
  py::object label;

  // With `owner`, a list that holds the arguments, each argument is freed as soon as the plan is past it.
  py::object run(PyObject* const* arguments, size_t count, PyObject* owner) const {
    if (count != plan.parameter_count) throw std::invalid_argument("a plan was given the wrong number of inputs");
    Label range(label, {arguments, count});
    PythonHost host(plan.value_count, constants, host_functions);
    for (size_t index = 0; index < count; ++index) host.set(index, arguments[index]);
    if (owner) PyList_SetSlice(owner, 0, count, nullptr);
    Executor executor(plan, arenas, host, &host);
    try {
      executor.run();
    } catch (const AssumptionFailed& error) {
      PyErr_SetString(assumption_failed, error.what());
      throw py::error_already_set();
    } catch (const std::exception&) {
      if (executor.may_retry()) throw;
      throw_as_final();
    }
    py::tuple results(plan.results.size());
    for (size_t index = 0; index < plan.results.size(); ++index)
      PyTuple_SET_ITEM(results.ptr(), index, host.object_for(plan.results[index], executor.integers()).release().ptr());
    return results;
  }
};

const LoadedPlan& plan_in(PyObject* capsule) {
  return *static_cast<LoadedPlan*>(PyCapsule_GetPointer(capsule, nullptr));
}

PyObject* run(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
  return for_python([&] { return plan_in(self).run(arguments, count, nullptr); });
}

PyObject* consume(PyObject* self, PyObject* arguments) {
  return for_python([&] {
    if (!PyList_Check(arguments)) throw std::invalid_argument("expected a list of inputs");
    return plan_in(self).run(PySequence_Fast_ITEMS(arguments), PyList_GET_SIZE(arguments), arguments);
  });
}

PyMethodDef run_definition = {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run)), METH_FASTCALL,
                              nullptr};
PyMethodDef consume_definition = {"consume", consume, METH_O, nullptr};

void prepare_plans(py::object draw_seed, py::object bump_versions, py::object owns_storage, py::object assumption_class,
                   py::object final_class) {
  host_functions = {draw_seed, bump_versions, owns_storage};
  assumption_failed = assumption_class.release().ptr();
  final_failure = final_class.release().ptr();
  Label::find_profiler();
}

py::object load_plan(std::string_view image, const std::vector<int64_t>& functions, std::vector<py::object> constants,
                     py::object label) {
  if (!assumption_failed) throw std::logic_error("`prepare_plans` has not been called");
  auto* loaded = new LoadedPlan{Plan::decode(image, functions, constants.size()), std::move(constants), label};
  py::capsule owner(loaded, [](void* pointer) { delete static_cast<LoadedPlan*>(pointer); });
  return own(PyCFunction_New(loaded->plan.consumes_arguments ? &consume_definition : &run_definition, owner.ptr()));
}

}  // namespace

void bind_plans(py::module_& module) {
  module.attr("PLAN_FORMAT") = kPlanFormat;
  module.attr("STEP_NAMES") = step_names();
  module.def("prepare_plans", prepare_plans, py::kw_only(), py::arg("draw_seed"), py::arg("bump_versions"),
             py::arg("owns_storage"), py::arg("assumption_failed"), py::arg("final_failure"),
             "Supplies what steps need from Python.");
  module.def("load_plan", load_plan,
             "A function that runs the plan. A consuming one takes its inputs in a list, which it empties.");
  module.def("release_arena", [] { arenas.clear(); });
}

}  // namespace pycompile
