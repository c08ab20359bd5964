#include "plan.h"

#include <cstring>
#include <stdexcept>
#include <string>

namespace pycompile {
namespace {

constexpr int kMaxNesting = 64;  // of lists in an operand, and of steps in a `Repeat`

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(std::string("a plan's image ") + problem);
}

// Reads an image from front to back. Its words have 32 bits, and a list starts with its length.
class Reader {
 public:
  explicit Reader(std::string_view image) : rest_(image) {}

  bool is_at_end() const { return rest_.empty(); }
  int32_t word() { return next<int32_t>(); }
  int64_t wide() { return next<int64_t>(); }

  int32_t below(size_t limit) {
    const int32_t number = word();
    require(number >= 0 && size_t(number) < limit, "holds a number that is out of range");
    return number;
  }

  // Everything that is counted takes at least a word of the image.
  size_t count() {
    const size_t number = below(INT32_MAX);
    require(number <= rest_.size() / sizeof(int32_t), "is cut short");
    return number;
  }

  template <class Read>
  auto list(Read read) {
    std::vector<decltype(read())> items(count());
    for (auto& item : items) item = read();
    return items;
  }

  Int integer() { return below(integer_count); }
  Value value() { return below(value_count); }
  Constant constant() { return below(constant_count); }
  ElementType dtype() { return {word(), word()}; }

  std::vector<Int> integers() {
    return list([&] { return integer(); });
  }

  std::vector<Value> values() {
    return list([&] { return value(); });
  }

  LayoutRegisters layout() {
    LayoutRegisters registers = integers();
    require(registers.size() % 2 == 0, "has a layout with more sizes than strides");
    return registers;
  }

  std::vector<Operand> operands(int depth = 0) {
    require(depth < kMaxNesting, "has lists that are nested too deeply");
    return list([&]() -> Operand {
      const auto kind = Operand::Kind(below(Operand::kList + 1));
      if (kind == Operand::kList) return {kind, 0, operands(depth + 1)};
      return {kind, kind == Operand::kInt ? integer() : kind == Operand::kValue ? value() : constant(), {}};
    });
  }

  std::vector<Step> steps();

  size_t integer_count = 0;
  size_t value_count = 0;
  size_t constant_count = 0;

 private:
  template <class T>
  T next() {
    require(rest_.size() >= sizeof(T), "is cut short");
    T number;
    std::memcpy(&number, rest_.data(), sizeof(T));
    rest_.remove_prefix(sizeof(T));
    return number;
  }

  std::string_view rest_;
  int step_depth_ = 0;
};

Step read_compute(Reader& in) {
  return Compute{SizeProgram(in.list([&] {
    const auto function = SizeProgram::Function(in.below(SizeProgram::Maximum + 1));
    return SizeProgram::Instruction{function, in.integer(), in.integer(), in.integer()};
  }))};
}

Step read_run(Reader& in) {
  Run run{in.integer(), in.list([&] { return Launch{in.word() != 0, in.integer(), in.integers(), in.constant()}; }), 0};
  for (const Launch& launch : run.launches) run.argument_count += launch.arguments.size();
  return run;
}

Step read_expect(Reader& in) {
  return Expect{in.value(), in.dtype(), in.layout(), in.list([&] { return Extent{in.value(), in.integer()}; })};
}

struct Decoder {
  const char* name;
  Step (*read)(Reader&);
};

// The fields in braces are read from left to right.
#define FIELDS(name, ...) {#name, [](Reader& in) -> Step { return name{__VA_ARGS__}; }}
const Decoder kDecoders[] = {
    {"Compute", read_compute},
    FIELDS(Assume, in.integer(), Assume::Relation(in.below(Assume::kNonnegative + 1))),
    FIELDS(ReadNumber, in.integer(), in.value()),
    FIELDS(ReadAddress, in.integer(), in.value()),
    FIELDS(ReserveArena, in.integer(), in.integer()),
    FIELDS(LoadConstant, in.value(), in.constant()),
    FIELDS(Allocate, in.value(), in.dtype(), in.word(), in.layout()),
    FIELDS(AllocateOrReuse, in.value(), in.value(), in.dtype(), in.word(), in.layout()),
    FIELDS(View, in.value(), in.value(), in.integer(), in.layout()),
    FIELDS(DrawSeed, in.value(), in.word()),
    {"Run", read_run},
    FIELDS(ForbidRetry),
    FIELDS(CopyInto, in.value(), in.value()),
    FIELDS(BumpVersions, in.values()),
    FIELDS(Release, in.values()),
    FIELDS(ReadFlag, in.integer(), in.integer()),
    FIELDS(Repeat, in.integer(), in.integer(), in.steps(), in.integer()),
    FIELDS(Wrap, in.value(), in.integer(), in.dtype(), in.layout()),
    FIELDS(CallTorch, in.value(), in.constant(), in.operands(), in.constant()),
    FIELDS(LaunchTriton, in.constant(), in.integers(), in.integers(), in.integer()),
    FIELDS(GetItem, in.value(), in.value(), in.word()),
    FIELDS(ReadSize, in.integer(), in.value(), in.word()),
    {"Expect", read_expect},
};
#undef FIELDS
static_assert(std::size(kDecoders) == std::variant_size_v<AnyStep>);

std::vector<Step> Reader::steps() {
  require(++step_depth_ < kMaxNesting, "has steps that are nested too deeply");
  auto steps = list([&] { return kDecoders[below(std::size(kDecoders))].read(*this); });
  --step_depth_;
  return steps;
}

}  // namespace

Plan Plan::decode(std::string_view image, std::span<const int64_t> functions, size_t constant_count) {
  Reader in(image);
  require(in.word() == kPlanFormat, "has a format that this version cannot read");
  Plan plan;
  plan.integers = in.list([&] { return in.wide(); });
  require(plan.integers.size() > kThreadCount, "lacks the registers that the executor fills in");
  plan.parameter_count = in.below(INT32_MAX);
  plan.value_count = plan.parameter_count + in.count();
  plan.consumes_arguments = in.word();
  in.integer_count = plan.integers.size();
  in.value_count = plan.value_count;
  in.constant_count = constant_count;

  const std::vector<Int> function_registers = in.integers();
  require(function_registers.size() == functions.size(), "needs another number of kernels");
  for (size_t index = 0; index < functions.size(); ++index) plan.integers[function_registers[index]] = functions[index];

  plan.steps = in.steps();
  plan.results = in.operands();
  require(in.is_at_end(), "goes on after its end");
  return plan;
}

std::vector<const char*> step_names() {
  std::vector<const char*> names;
  for (const Decoder& decoder : kDecoders) names.push_back(decoder.name);
  return names;
}

}  // namespace pycompile
