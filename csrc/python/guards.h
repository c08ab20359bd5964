// The guard checker. `pycompile.capture.guards.checks` defines what the operations mean, and holds their Python twin.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "../runtime/sizes.h"
#include "python.h"
#include "tensor.h"

namespace pycompile {

// A tree of sources, flattened: each fetch fills the next register, and each check reads some. The first registers
// hold the frame's function and its values.
class Guards {
 public:
  using Source = std::vector<std::tuple<std::string, std::vector<int>, py::object>>;

  Guards(size_t roots, const Source& source, std::vector<int> results, py::object missing);

  size_t size() const { return size_; }
  size_t roots() const { return roots_; }
  const std::vector<int>& results() const { return results_; }

  // The index of the first operation that fails, or -1.
  int first_failure(Registers& registers) const;
  // The same verdict, sooner: what was read from a dict or a class is not read again while that stays unchanged.
  bool hold(Registers& registers) const;

 private:
  enum Kind {
    // Fetches.
    Constant,
    Referent,
    Attribute,
    InstanceDict,
    ClassLookup,
    TypeOf,
    Entry,
    Item,
    Contents,
    Call,
    Mode,
    // Checks.
    Is,
    IsReferent,
    HasType,
    Equals,
    Length,
    Present,
    Same,
    Distinct,
    TensorLike,
    SizesHold,
  };
  struct TensorPattern {
    int32_t dtype, device;
    std::vector<int64_t> sizes, strides;  // -1 matches anything
    bool requires_grad, is_complex;
  };
  struct SizeConditions {
    std::vector<int64_t> initial;
    std::vector<int> inputs, zero, nonzero, nonnegative;
    SizeProgram program;
  };
  struct Operation {
    Kind kind;
    int first;   // of `inputs`, kept apart because most operations have no other
    int result;  // the register that a fetch fills
    py::object operand;
    Py_ssize_t number = 0;
    std::vector<int> inputs;
    std::vector<PyObject*> settled;  // for `Distinct`: further objects, which a snapshot has sorted
  };
  // Operations whose outcome depends only on the contents of one dict, of one class, or on torch's modes.
  struct Group {
    Kind kind;  // of its fetches
    int base;
    std::vector<const Operation*> members;
    std::vector<int> needed;                // the registers that are used outside it
    mutable Stamp stamp{};                  // when they last all held. The GIL protects it.
    mutable std::vector<PyObject*> values;  // of `needed` then, which the dict or class still keeps alive
  };
  struct Step {
    const Operation* operation;
    int group;  // if there is no operation
  };

  // The outcome of the steps that only follow pointers and compare them. See snapshot.cpp.
  struct Snapshot {
    struct Word {
      const void* address;
      uintptr_t value;
    };
    std::vector<std::pair<int, PyObject*>> roots;   // the registers that it starts from
    std::vector<Word> words;                        // while these are the same, so is the outcome,
    std::vector<std::pair<int, PyObject*>> values;  // and these registers' values are alive
    std::vector<PyObject*> tensors;                 // among them, which are about to be checked
    std::vector<Step> remaining;
    std::deque<Operation> shortened;  // some of those

    // Fills the registers that the remaining steps need, unless something has changed.
    bool restore(Registers& registers) const;
  };
  // Of a step, across snapshots.
  struct History {
    uint64_t digest = 0;  // of its inputs and its words
    bool varies = false;
  };
  using Addresses = std::vector<const void*>;

  std::shared_ptr<const Snapshot> take_snapshot(Registers& frame) const;
  std::optional<Addresses> words_behind(const Step& step, Registers& registers) const;
  Operation without_settled(const Operation& distinct, Registers& registers) const;
  static const void* version_word(const Group& group, PyObject* base);

  void form_groups();
  bool run(const Step& step, Registers& registers) const;
  bool run(const Operation& operation, Registers& registers) const;
  bool run(const Group& group, Registers& registers) const;
  PyObject* fetch(const Operation& operation, Registers& registers) const;
  bool holds(const Operation& operation, Registers& registers) const;
  bool matches(const TensorPattern& pattern, PyObject* object) const;
  bool sizes_hold(const Operation& operation, Registers& registers) const;

  size_t roots_, size_;
  std::vector<Operation> operations_;
  std::vector<TensorPattern> patterns_;
  std::vector<SizeConditions> conditions_;
  std::vector<int> results_;
  std::vector<Group> groups_;
  std::vector<Step> steps_;
  py::object missing_;
  // The GIL protects these.
  mutable std::shared_ptr<const Snapshot> snapshot_;
  mutable std::vector<History> histories_;
  mutable bool held_last_time_ = false;
};

}  // namespace pycompile
