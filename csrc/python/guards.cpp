#include "guards.h"

#include <cstring>
#include <map>

namespace pycompile {
namespace {

constexpr size_t kMinStepsForSnapshot = 64;

// Null once the referent is gone.
PyObject* referent(PyObject* reference) {
  PyObject* object = reinterpret_cast<PyWeakReference*>(reference)->wr_object;
  return object != Py_None && Py_REFCNT(object) > 0 ? object : nullptr;
}

// Unlike `==`, this tells 1 from True and 0.0 from -0.0, and lets NaN match itself.
bool identical_values(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a) || PyComplex_CheckExact(a)) {
    Py_complex x = PyComplex_AsCComplex(a), y = PyComplex_AsCComplex(b);
    return std::memcmp(&x, &y, sizeof x) == 0;
  }
  if (!PyTuple_Check(a)) return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
  if (PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(a); ++index)
    if (!identical_values(PyTuple_GET_ITEM(a, index), PyTuple_GET_ITEM(b, index))) return false;
  return true;
}

// A subclass's own `__len__` has no say.
Py_ssize_t stored_length(PyObject* object) {
  if (PyDict_Check(object)) return PyDict_GET_SIZE(object);
  if (PyList_Check(object) || PyTuple_Check(object)) return Py_SIZE(object);
  return PyAnySet_Check(object) ? PySet_GET_SIZE(object) : -1;
}

bool fits(const std::vector<int64_t>& wanted, const int64_t* actual) {
  return std::equal(wanted.begin(), wanted.end(), actual, [](int64_t a, int64_t b) { return a == b || a == -1; });
}

// A dict's version is unique among all dicts. From 3.13 on, it misses writes to an instance's attributes.
const uint64_t* dict_version([[maybe_unused]] PyObject* object) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  if (PyDict_Check(object)) return &reinterpret_cast<PyDictObject*>(object)->ma_version_tag;
#endif
  return nullptr;
}

Stamp dict_stamp(PyObject* object) {
  const uint64_t* version = dict_version(object);
  return version ? Stamp{*version} : Stamp{};
}

Stamp class_stamp(PyObject* object) {
  if (!PyType_Check(object)) return {};
  auto* type = reinterpret_cast<PyTypeObject*>(object);
  const bool is_valid = PY_VERSION_HEX >= 0x030D0000 || PyType_HasFeature(type, Py_TPFLAGS_VALID_VERSION_TAG);
  return {is_valid ? type->tp_version_tag : 0, reinterpret_cast<uintptr_t>(type)};
}

// Where a function keeps the attribute, or 0. Reading it the usual way takes several times as long.
Py_ssize_t function_field(const std::string& name) {
  if (name == "__code__") return offsetof(PyFunctionObject, func_code);
  if (name == "__closure__") return offsetof(PyFunctionObject, func_closure);
  if (name == "__defaults__") return offsetof(PyFunctionObject, func_defaults);
  if (name == "__globals__") return offsetof(PyFunctionObject, func_globals);
  return name == "__builtins__" ? offsetof(PyFunctionObject, func_builtins) : 0;
}

// Runs `body`, which says whether guards hold. An ordinary exception means that they do not.
template <class Body>
bool quietly(Body body) {
  try {
    if (body()) return true;
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::runtime_error&) {  // a tensor without plain sizes
  }
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
  PyErr_Clear();
  return false;
}

}  // namespace

Guards::Guards(size_t roots, const Source& source, std::vector<int> results, py::object missing)
    : roots_(roots), size_(roots), results_(std::move(results)), missing_(std::move(missing)) {
  for (const auto& [name, inputs, operand] : source) {
    Kind kind = parse_name<Kind>(
        name, {"constant", "referent", "attribute", "instance_dict", "class_lookup", "type",        "entry",
               "item",     "contents", "call",      "mode",          "is",           "is_referent", "has_type",
               "equals",   "length",   "present",   "same",          "distinct",     "tensor",      "sizes"});
    Operation operation{kind, inputs.empty() ? 0 : inputs[0], int(size_), operand, 0, inputs, {}};
    if (kind == Attribute) operation.number = function_field(operand.cast<std::string>());
    if (kind == Item || kind == Length) operation.number = operand.cast<Py_ssize_t>();
    if (kind == TensorLike) {
      using Sizes = std::vector<int64_t>;
      auto [dtype, device, sizes, strides, requires_grad, is_complex] =
          operand.cast<std::tuple<int32_t, int32_t, Sizes, Sizes, bool, bool>>();
      operation.number = patterns_.size();
      patterns_.push_back({dtype, device, sizes, strides, requires_grad, is_complex});
    }
    if (kind == SizesHold) {
      using Slots = std::vector<int>;
      auto [initial, slots, program, zero, nonzero, nonnegative] =
          operand.cast<std::tuple<std::vector<int64_t>, Slots, SizeProgram::Source, Slots, Slots, Slots>>();
      operation.number = conditions_.size();
      conditions_.push_back({initial, slots, zero, nonzero, nonnegative, SizeProgram(program)});
    }
    size_ += kind < Is;
    operations_.push_back(std::move(operation));
  }
  form_groups();
}

// A group runs where its first member stood. The others need nothing but that member's base, so they can move up.
void Guards::form_groups() {
  std::map<std::pair<Kind, int>, int> by_base;
  std::vector<int> group_of(size_, -1);
  std::vector<bool> is_needed(size_);
  for (const Operation& operation : operations_) {
    PyObject* operand = operation.operand.ptr();
    const Kind kind = operation.kind;
    const bool is_scalar = PyLong_CheckExact(operand) || PyUnicode_CheckExact(operand) || PyFloat_CheckExact(operand) ||
                           PyBool_Check(operand) || operand == Py_None;
    if (kind == Distinct && operation.inputs.empty()) continue;
    int group = -1;
    if (kind == Mode || kind == ClassLookup || (kind == Entry && operation.inputs.size() == 1 && is_scalar)) {
      auto [found, is_new] = by_base.try_emplace({kind, operation.first}, groups_.size());
      group = group_of[operation.result] = found->second;
      if (is_new) groups_.push_back({kind, operation.first}), steps_.push_back({nullptr, group});
      is_needed[operation.first] = true;
    } else if (kind >= Is && (group = group_of[operation.first]) >= 0) {
      // The check must give the same answer for as long as the object is the same.
      auto* type = kind == HasType ? reinterpret_cast<PyTypeObject*>(referent(operand)) : nullptr;
      const bool is_fixed = type && !PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) && type != &PyModule_Type;
      const bool is_value = kind == Equals && (is_scalar || groups_[group].kind == Mode);
      if (!(kind == Is || kind == IsReferent || kind == Present || is_fixed || is_value)) group = -1;
    }
    if (group >= 0) {
      groups_[group].members.push_back(&operation);
      continue;
    }
    steps_.push_back({&operation, -1});
    for (int input : operation.inputs) is_needed[input] = true;
  }
  for (int result : results_) is_needed[result] = true;
  for (size_t slot = 0; slot < size_; ++slot)
    if (is_needed[slot] && group_of[slot] >= 0) groups_[group_of[slot]].needed.push_back(slot);
}

inline bool Guards::run(const Operation& operation, Registers& registers) const {
  return operation.kind < Is ? (registers[operation.result] = fetch(operation, registers)) != nullptr
                             : holds(operation, registers);
}

inline bool Guards::run(const Group& group, Registers& registers) const {
  auto current = [&, base = registers[group.base]] {
    if (group.kind == Mode) return group.needed.empty() ? modes_stamp() : Stamp{};  // nothing keeps its answers alive
    return group.kind == Entry ? dict_stamp(base) : class_stamp(base);
  };
  const Stamp before = current();
  if (before[0] && before[0] == group.stamp[0] && before[1] == group.stamp[1] && before[2] == group.stamp[2]) {
    for (size_t index = 0; index < group.needed.size(); ++index)
      registers[group.needed[index]] = Py_NewRef(group.values[index]);
    return true;
  }
  for (const Operation* member : group.members)
    if (!run(*member, registers)) return false;
  group.stamp = current() == before ? before : Stamp{};
  group.values.clear();
  for (int slot : group.needed) group.values.push_back(registers[slot]);
  return true;
}

bool Guards::run(const Step& step, Registers& registers) const {
  return step.operation ? run(*step.operation, registers) : run(groups_[step.group], registers);
}

// Where the stamp of a group's dict or class lies, if it has one.
const void* Guards::version_word(const Group& group, PyObject* base) {
  if (group.kind == ClassLookup && class_stamp(base)[0]) return &reinterpret_cast<PyTypeObject*>(base)->tp_version_tag;
  return group.kind == Entry ? dict_version(base) : nullptr;
}

bool Guards::hold(Registers& registers) const {
  auto run_all = [&](const std::vector<Step>& steps) {
    return std::ranges::all_of(steps, [&](const Step& step) { return run(step, registers); });
  };
  // Guards that failed last time will probably fail again, and sooner without a snapshot.
  held_last_time_ = quietly([&] {
    if (steps_.size() < kMinStepsForSnapshot || !held_last_time_) return run_all(steps_);
    const auto snapshot = snapshot_;  // a step may let in another thread that replaces it
    if (snapshot && snapshot->restore(registers)) return run_all(snapshot->remaining);
    if (!run_all(steps_)) return false;
    snapshot_ = take_snapshot(registers);
    return !PyErr_Occurred();
  });
  return held_last_time_;
}

int Guards::first_failure(Registers& registers) const {
  size_t index = 0;
  const bool all_hold = quietly([&] {
    while (index < operations_.size() && run(operations_[index], registers)) ++index;
    return index == operations_.size();
  });
  return all_hold ? -1 : index;
}

PyObject* Guards::fetch(const Operation& operation, Registers& registers) const {
  PyObject *base = registers[operation.first], *operand = operation.operand.ptr();
  auto or_missing = [&](PyObject* found) { return Py_NewRef(found ? found : missing_.ptr()); };
  switch (operation.kind) {
    case Constant:
      return Py_NewRef(operand);
    case Referent:
      return Py_XNewRef(referent(operand));
    case Attribute: {
      if (operation.number && PyFunction_Check(base)) {
        PyObject* field = *reinterpret_cast<PyObject**>(reinterpret_cast<char*>(base) + operation.number);
        return Py_NewRef(field ? field : Py_None);
      }
      PyObject* value = PyObject_GenericGetAttr(base, operand);
      if (value || !PyErr_ExceptionMatches(PyExc_AttributeError)) return value;
      PyErr_Clear();
      return or_missing(nullptr);
    }
    case InstanceDict:
      return PyObject_GenericGetDict(base, nullptr);
    case ClassLookup:
      return PyType_Check(base) ? or_missing(_PyType_Lookup(reinterpret_cast<PyTypeObject*>(base), operand)) : nullptr;
    case TypeOf:
      return Py_NewRef(Py_TYPE(base));
    case Entry: {
      if (!PyDict_Check(base)) return nullptr;
      PyObject* value =
          PyDict_GetItemWithError(base, operation.inputs.size() > 1 ? registers[operation.inputs[1]] : operand);
      return !value && PyErr_Occurred() ? nullptr : or_missing(value);
    }
    case Item:
      if (!(PyList_Check(base) || PyTuple_Check(base)) || operation.number >= Py_SIZE(base)) return nullptr;
      return Py_NewRef(PySequence_Fast_GET_ITEM(base, operation.number));
    case Contents:
      return PyCell_Check(base) ? or_missing(PyCell_GET(base)) : nullptr;
    default: {
      Scratch<PyObject*, 8> arguments(operation.inputs.size());
      for (size_t index = 0; index < operation.inputs.size(); ++index)
        arguments[index] = registers[operation.inputs[index]];
      return PyObject_Vectorcall(operand, arguments.begin(), operation.inputs.size(), nullptr);
    }
  }
}

bool Guards::holds(const Operation& operation, Registers& registers) const {
  PyObject *value = registers[operation.first], *operand = operation.operand.ptr();
  switch (operation.kind) {
    case Is:
      return value == operand;
    case IsReferent:
      return value == referent(operand);
    case HasType:
      return reinterpret_cast<PyObject*>(Py_TYPE(value)) == referent(operand);
    case Equals:
      return identical_values(value, operand);
    case Length:
      return stored_length(value) == operation.number;
    case Present:
      return (value != missing_.ptr()) == (operand == Py_True);
    case Same:
      return value == registers[operation.inputs[1]];
    case Distinct: {
      Scratch<PyObject*> objects(operation.inputs.size());
      std::transform(operation.inputs.begin(), operation.inputs.end(), objects.begin(),
                     [&](int slot) { return registers[slot]; });
      std::sort(objects.begin(), objects.end());
      auto is_settled = [&](PyObject* object) { return std::ranges::binary_search(operation.settled, object); };
      return std::adjacent_find(objects.begin(), objects.end()) == objects.end() &&
             std::none_of(objects.begin(), objects.end(), is_settled);
    }
    case TensorLike:
      return matches(patterns_[operation.number], value);
    default:
      return sizes_hold(operation, registers);
  }
}

// An earlier check has established the object's type.
bool Guards::matches(const TensorPattern& pattern, PyObject* object) const {
  Tensor tensor(object);
  if (!tensor.is_strided() || tensor.dtype() != pattern.dtype || tensor.device() != pattern.device) return false;
  Layout layout = tensor.layout();
  return layout.rank == static_cast<int64_t>(pattern.sizes.size()) && fits(pattern.sizes, layout.sizes) &&
         fits(pattern.strides, layout.strides) && tensor.requires_grad() == pattern.requires_grad && !tensor.is_neg() &&
         !(pattern.is_complex && tensor.is_conj());
}

bool Guards::sizes_hold(const Operation& operation, Registers& registers) const {
  const SizeConditions& conditions = conditions_[operation.number];
  Scratch<int64_t> sizes(conditions.initial.size());
  std::copy(conditions.initial.begin(), conditions.initial.end(), sizes.begin());
  for (size_t index = 0; index < operation.inputs.size(); ++index) {
    sizes[conditions.inputs[index]] = PyLong_AsLongLong(registers[operation.inputs[index]]);
    if (PyErr_Occurred()) return false;
  }
  auto all = [&](const std::vector<int>& slots, auto test) {
    return std::all_of(slots.begin(), slots.end(), [&](int slot) { return test(sizes[slot], 0); });
  };
  return conditions.program.run(sizes.begin()) && all(conditions.zero, std::equal_to<>()) &&
         all(conditions.nonzero, std::not_equal_to<>()) && all(conditions.nonnegative, std::greater_equal<>());
}

void bind_guards(py::module_& module) {
  py::class_<Guards, std::shared_ptr<Guards>>(module, "Guards")
      .def(py::init<size_t, const Guards::Source&, std::vector<int>, py::object>())
      .def("first_failure", [](const Guards& guards, const std::vector<py::object>& roots) {
        if (roots.size() != guards.roots()) throw std::invalid_argument("wrong number of values");
        Registers registers(guards.size());
        for (size_t index = 0; index < roots.size(); ++index) registers.set(index, roots[index]);
        return guards.first_failure(registers);
      });
}

}  // namespace pycompile
