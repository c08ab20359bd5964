// The steps of a plan, field by field as `pycompile.runtime.plan.steps` declares and explains them.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "sizes.h"

namespace pycompile {

using Int = int32_t;       // an integer register
using Value = int32_t;     // a value register, which the host holds
using Constant = int32_t;  // a position in the host's table of constants

// Integer registers that the executor fills in.
constexpr Int kFaultAddress = 0;
constexpr Int kThreadCount = 1;

struct ElementType {
  int32_t code;  // torch's
  int32_t bytes;
};
using Device = int32_t;  // torch's type and index in one number

// The registers of a tensor's sizes, and then those of its strides.
using LayoutRegisters = std::vector<Int>;

// An argument of a call, or a result of the plan.
struct Operand {
  enum Kind { kInt, kValue, kConstant, kList } kind;
  int32_t number;              // of the register or the constant
  std::vector<Operand> items;  // of a list
};

struct Launch {
  bool waits;
  Int function;
  std::vector<Int> arguments;
  Constant label;
};

// Steps that any host can run.

struct Compute {
  SizeProgram program;
};
struct Assume {
  Int size;
  enum Relation { kZero, kNonzero, kNonnegative } relation;
};
struct ReadNumber {
  Int result;
  Value number;
};
struct ReadAddress {
  Int result;
  Value tensor;
};
struct ReserveArena {
  Int result;
  Int size;
};
struct LoadConstant {
  Value result;
  Constant tensor;
};
struct Allocate {
  Value result;
  ElementType dtype;
  Device device;
  LayoutRegisters layout;
};
struct AllocateOrReuse {
  Value result;
  Value donor;
  ElementType dtype;
  Device device;
  LayoutRegisters layout;
};
struct View {
  Value result;
  Value base;
  Int offset;
  LayoutRegisters layout;
};
struct DrawSeed {
  Value result;
  Device device;
};
struct Run {
  Int work;
  std::vector<Launch> launches;
  size_t argument_count;  // of all the launches
};
struct ForbidRetry {};
struct CopyInto {
  Value target;
  Value source;
};
struct BumpVersions {
  std::vector<Value> tensors;
};
struct Release {
  std::vector<Value> values;
};
struct ReadFlag {
  Int result;
  Int address;
};
struct Step;
struct Repeat {
  Int result;
  Int count;
  std::vector<Step> steps;
  Int again;
};

// Steps that need torch.

struct Wrap {
  Value result;
  Int address;
  ElementType dtype;
  LayoutRegisters layout;
};
struct CallTorch {
  Value result;
  Constant function;
  std::vector<Operand> arguments;
  Constant keywords;  // a tuple of the names of the last arguments
};
struct LaunchTriton {
  Constant kernel;
  std::vector<Int> arguments;
  std::vector<Int> programs;
  Int largest_index;
};
struct GetItem {
  Value result;
  Value sequence;
  int32_t position;
};
struct ReadSize {
  Int result;
  Value tensor;
  int32_t dim;
};
struct Extent {
  Value tensor;
  Int bytes;
};
struct Expect {
  Value tensor;
  ElementType dtype;
  LayoutRegisters layout;
  std::vector<Extent> apart_from;
};

using AnyStep = std::variant<Compute, Assume, ReadNumber, ReadAddress, ReserveArena, LoadConstant, Allocate,
                             AllocateOrReuse, View, DrawSeed, Run, ForbidRetry, CopyInto, BumpVersions, Release,
                             ReadFlag, Repeat, Wrap, CallTorch, LaunchTriton, GetItem, ReadSize, Expect>;
// A class, which unlike an alias can be declared before `Repeat`.
struct Step : AnyStep {
  using AnyStep::AnyStep;
};

}  // namespace pycompile
