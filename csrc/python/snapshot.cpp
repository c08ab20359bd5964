// Snapshots, which spare the guards of a large model from following thousands of pointers.
//
// A step of a model flushes the caches, so each pointer would cost a trip to memory, one after another. But most checks
// depend only on a word or two, such as an object's type or a dict's version. A snapshot lists those words with their
// addresses, and they are then compared many at a time. Each word that matches shows that the next ones are still
// alive.
#include <cstring>
#include <unordered_set>

#include "guards.h"

namespace pycompile {
namespace {

constexpr size_t kPrefetchDistance = 32;  // words

uintptr_t word_at(const void* address) {
  uintptr_t word;
  std::memcpy(&word, address, sizeof word);
  return word;
}

const void* referent_word(const py::object& reference) {
  return &reinterpret_cast<PyWeakReference*>(reference.ptr())->wr_object;
}

}  // namespace

// No Python code runs here, so nothing can change between the comparisons and the references that are taken.
bool Guards::Snapshot::restore(Registers& registers) const {
  for (const auto& [slot, object] : roots)
    if (registers[slot] != object) return false;
  for (size_t index = 0; index < words.size(); ++index) {
    __builtin_prefetch(words[std::min(index + kPrefetchDistance, words.size() - 1)].address);
    if (word_at(words[index].address) != words[index].value) return false;
  }
  for (const auto& [slot, object] : values) registers[slot] = Py_NewRef(object);
  Tensor::prefetch(tensors);
  return true;
}

// The addresses of all that a step's outcome depends on, besides which objects its inputs are. They come in an order in
// which they are safe to read. Nothing, if it depends on more.
std::optional<Guards::Addresses> Guards::words_behind(const Step& step, Registers& registers) const {
  PyObject* base = registers[step.operation ? step.operation->first : groups_[step.group].base];
  const void* type = &base->ob_type;
  if (!step.operation) {
    const void* version = version_word(groups_[step.group], base);
    return version ? std::optional(Addresses{type, version}) : std::nullopt;
  }
  const Operation& operation = *step.operation;
  const void* length = &reinterpret_cast<PyVarObject*>(base)->ob_size;
  switch (operation.kind) {
    case Constant:
    case Is:
    case Present:
    case Same:
    case Distinct:
      return Addresses{};
    case Referent:
    case IsReferent:
      return Addresses{referent_word(operation.operand)};
    case HasType:
      return Addresses{type, referent_word(operation.operand)};
    case TypeOf:
      return Addresses{type};
    case Attribute:
      if (!operation.number || !PyFunction_Check(base)) break;
      return Addresses{type, reinterpret_cast<char*>(base) + operation.number};
    case InstanceDict:
#if PY_VERSION_HEX < 0x030D0000  // later ones give dicts no version, so it would lead nowhere
      if (PyObject** place = _PyObject_GetDictPtr(base); place && *place) return Addresses{type, place};
#endif
      break;
    case Contents:
      if (!PyCell_Check(base)) break;
      return Addresses{type, &reinterpret_cast<PyCellObject*>(base)->ob_ref};
    case Length:
      if (PyDict_Check(base)) return Addresses{type, &reinterpret_cast<PyDictObject*>(base)->ma_used};
      if (!PyList_Check(base) && !PyTuple_Check(base)) break;
      return Addresses{type, length};
    case Item:
      if (!(PyList_Check(base) || PyTuple_Check(base)) || operation.number >= Py_SIZE(base)) break;
      return Addresses{type, length, PyList_Check(base) ? &reinterpret_cast<PyListObject*>(base)->ob_item : type,
                       PySequence_Fast_ITEMS(base) + operation.number};
    default:
      break;
  }
  return std::nullopt;
}

// A write to one dict makes a check over all the dicts that were read. Those that the snapshot fixes need no register.
Guards::Operation Guards::without_settled(const Operation& distinct, Registers& registers) const {
  Operation shortened = distinct;
  shortened.inputs.clear();
  for (int slot : distinct.inputs) {
    if (size_t(slot) >= roots_ && registers[slot])
      shortened.settled.push_back(registers[slot]);
    else
      shortened.inputs.push_back(slot);
  }
  std::ranges::sort(shortened.settled);
  const bool has_twins = std::ranges::adjacent_find(shortened.settled) != shortened.settled.end();
  if (has_twins || shortened.inputs.empty()) return distinct;
  shortened.first = shortened.inputs[0];
  return shortened;
}

// It runs the steps that it covers once more, with no Python code between them, so that the words belong together.
//
// A step whose words differ from the last snapshot's is left out for good, with all that depends on it. So what a
// program changes on each call soon stops spoiling the snapshot.
std::shared_ptr<const Guards::Snapshot> Guards::take_snapshot(Registers& frame) const {
  auto snapshot = std::make_shared<Snapshot>();
  Registers registers(size_);
  for (size_t slot = 0; slot < roots_; ++slot) registers[slot] = Py_NewRef(frame[slot]);
  std::vector<bool> is_needed(size_), is_read(size_);
  std::unordered_set<const void*> listed;
  histories_.resize(steps_.size());

  for (size_t index = 0; index < steps_.size(); ++index) {
    const Step& step = steps_[index];
    const std::vector<int> inputs = step.operation ? step.operation->inputs : std::vector{groups_[step.group].base};
    History& history = histories_[index];
    const bool can_run = !history.varies && std::ranges::all_of(inputs, [&](int slot) { return registers[slot]; });
    const std::optional<Addresses> addresses = can_run ? words_behind(step, registers) : std::nullopt;
    if (addresses) {
      uint64_t digest = 1;
      auto mix = [&](uintptr_t word) { digest = (digest ^ word) * 0x9e3779b97f4a7c15 | 1; };
      for (int slot : inputs) mix(reinterpret_cast<uintptr_t>(registers[slot]));
      for (const void* address : *addresses) mix(word_at(address) << 1);
      history = {digest, history.digest && history.digest != digest};
    }
    if ((!addresses || history.varies) && step.operation && step.operation->kind == Distinct) {
      const Operation& shortened = snapshot->shortened.emplace_back(without_settled(*step.operation, registers));
      snapshot->remaining.push_back({&shortened, -1});
      for (int slot : shortened.inputs) is_needed[slot] = true;
      continue;
    }
    if (!addresses || history.varies) {
      snapshot->remaining.push_back(step);
      for (int slot : inputs) is_needed[slot] = true;
      if (step.operation && step.operation->kind == TensorLike && can_run && inputs[0] >= int(roots_) &&
          Tensor::is_tensor(registers[inputs[0]]))
        snapshot->tensors.push_back(registers[inputs[0]]);
      continue;
    }
    for (const void* address : *addresses)
      if (listed.insert(address).second) snapshot->words.push_back({address, word_at(address)});
    for (int slot : inputs) is_read[slot] = true;
    if (!run(step, registers)) return nullptr;
  }

  for (int slot : results_) is_needed[slot] = true;
  for (size_t slot = 0; slot < size_; ++slot) {
    if (slot < roots_ && is_read[slot]) snapshot->roots.emplace_back(slot, registers[slot]);
    if (slot >= roots_ && is_needed[slot] && registers[slot]) snapshot->values.emplace_back(slot, registers[slot]);
  }
  return snapshot;
}

}  // namespace pycompile
