// A plan, decoded from the image that `pycompile.runtime.plan.encoding` writes.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "steps.h"

namespace pycompile {

constexpr int32_t kPlanFormat = 3;

struct Plan {
  // `functions` holds the addresses of the plan's kernels and then of its templates.
  // Throws `std::invalid_argument` if the image is cut short, is of another format, or names what does not exist.
  static Plan decode(std::string_view image, std::span<const int64_t> functions, size_t constant_count);

  std::vector<int64_t> integers;  // what the integer registers start as
  size_t value_count;
  size_t parameter_count;  // the arguments arrive in the first value registers
  bool consumes_arguments;
  std::vector<Step> steps;
  std::vector<Operand> results;
};

// The names of the steps, in the order of their opcodes.
std::vector<const char*> step_names();

}  // namespace pycompile
