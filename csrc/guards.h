// The guard checker. `pycompile.capture.guards` defines what the operations mean, and holds their Python twin.
#pragma once

#include <string>
#include <vector>

#include "python.h"
#include "sizes.h"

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
  int check(Registers& registers) const;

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
    int first;  // of `inputs`, kept apart because most operations have no other
    py::object operand;
    Py_ssize_t number = 0;
    std::vector<int> inputs;
  };

  PyObject* fetch(const Operation& operation, Registers& registers) const;
  bool holds(const Operation& operation, Registers& registers) const;
  bool matches(const TensorPattern& pattern, PyObject* object) const;
  bool sizes_hold(const Operation& operation, Registers& registers) const;

  size_t roots_, size_;
  std::vector<Operation> operations_;
  std::vector<TensorPattern> patterns_;
  std::vector<SizeConditions> conditions_;
  std::vector<int> results_;
  py::object missing_, requires_grad_, is_neg_, is_conj_;
};

}  // namespace pycompile
