// Integer arithmetic on sizes, as `pycompile.symbolic.program` emits it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace pycompile {

template <class Enum>
Enum parse_name(const std::string& name, std::initializer_list<const char*> names) {
  auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) throw std::invalid_argument("unknown operation " + name);
  return static_cast<Enum>(found - names.begin());
}

class SizeProgram {
 public:
  enum Function { Add, Multiply, FloorDivide, Modulo, Minimum, Maximum };
  struct Instruction {
    Function function;
    int result, left, right;
  };
  using Source = std::vector<std::tuple<std::string, int, int, int>>;

  SizeProgram() = default;
  explicit SizeProgram(std::vector<Instruction> instructions) : instructions_(std::move(instructions)) {}
  explicit SizeProgram(const Source& source) {
    for (const auto& [name, result, left, right] : source)
      instructions_.push_back(
          {parse_name<Function>(name, {"add", "mul", "floordiv", "mod", "min", "max"}), result, left, right});
  }

  // False on overflow or division by zero.
  bool run(int64_t* registers) const {
    for (const auto& [function, result, left, right] : instructions_)
      if (!apply(function, registers[left], registers[right], registers[result])) return false;
    return true;
  }

 private:
  static bool apply(Function function, int64_t a, int64_t b, int64_t& result) {
    if (function == Add) return !__builtin_add_overflow(a, b, &result);
    if (function == Multiply) return !__builtin_mul_overflow(a, b, &result);
    if (function == Minimum || function == Maximum) {
      result = function == Minimum ? std::min(a, b) : std::max(a, b);
      return true;
    }
    if (b == 0) return false;
    if (b == -1) return !__builtin_mul_overflow(a, function == FloorDivide ? -1 : 0, &result);  // `/` could trap
    const int64_t remainder = a % b;
    const bool rounds_down = remainder != 0 && (remainder < 0) != (b < 0);
    result = function == FloorDivide ? a / b - rounds_down : remainder + (rounds_down ? b : 0);
    return true;
  }

  std::vector<Instruction> instructions_;
};

}  // namespace pycompile
