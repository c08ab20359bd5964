#include "executor.h"

#include <algorithm>
#include <string>
#include <utility>

namespace pycompile {
namespace {

// Below this much work, waking other threads costs more than it saves.
constexpr int64_t kParallelWork = 1 << 16;
constexpr int64_t kTripsPerPoll = 16;

// The numbers that a layout's registers hold.
class LayoutValues {
 public:
  LayoutValues(const LayoutRegisters& registers, const int64_t* integers)
      : rank_(registers.size() / 2), numbers_(registers.size()) {
    for (size_t index = 0; index < registers.size(); ++index) numbers_[index] = integers[registers[index]];
  }
  operator Layout() { return {rank_, numbers_.begin(), numbers_.begin() + rank_}; }

 private:
  int64_t rank_;
  Scratch<int64_t, 16> numbers_;
};

}  // namespace

Executor::Executor(const Plan& plan, ArenaCache& arenas, Host& host, TorchHost* torch)
    : plan_(plan), host_(host), torch_(torch), outermost_arena_(arenas), integers_(plan.integers.size()) {
  std::copy(plan.integers.begin(), plan.integers.end(), integers_.begin());
  integers_[kFaultAddress] = reinterpret_cast<int64_t>(&fault_);
  integers_[kThreadCount] = host.thread_count();
}

void Executor::execute(const std::vector<Step>& steps) {
  for (const AnyStep& step : steps) std::visit([this](const auto& typed) { execute(typed); }, step);
}

void Executor::execute(const Compute& step) {
  if (!step.program.run(integers_.begin())) throw std::overflow_error("a size is out of range");
}

void Executor::execute(const Assume& step) {
  const int64_t size = integers_[step.size];
  const bool holds[] = {size == 0, size != 0, size >= 0};
  const char* const spellings[] = {" == 0", " != 0", " >= 0"};
  if (!holds[step.relation])
    throw AssumptionFailed("a size that depends on data does not satisfy " + std::to_string(size) +
                           spellings[step.relation]);
}

void Executor::execute(const ReadNumber& step) { integers_[step.result] = host_.read_number(step.number); }

void Executor::execute(const ReadAddress& step) {
  integers_[step.result] = reinterpret_cast<int64_t>(host_.read_address(step.tensor));
}

void Executor::execute(const ReserveArena& step) {
  integers_[step.result] = reinterpret_cast<int64_t>(arena_->reserve(integers_[step.size]));
}

void Executor::execute(const LoadConstant& step) { host_.load_constant(step.result, step.tensor); }

void Executor::execute(const Allocate& step) {
  host_.allocate(step.result, step.dtype, step.device, LayoutValues(step.layout, integers()));
}

void Executor::execute(const AllocateOrReuse& step) {
  LayoutValues layout(step.layout, integers());
  if (host_.is_unshared(step.donor))
    host_.view(step.result, step.donor, 0, layout);
  else
    host_.allocate(step.result, step.dtype, step.device, layout);
}

void Executor::execute(const View& step) {
  host_.view(step.result, step.base, integers_[step.offset], LayoutValues(step.layout, integers()));
}

void Executor::execute(const DrawSeed& step) { host_.draw_seed(step.result, step.device); }

void Executor::execute(const Run& step) {
  Scratch<int64_t> arguments(step.argument_count);
  int64_t* next = arguments.begin();
  for (const Launch& launch : step.launches)
    for (Int argument : launch.arguments) *next++ = integers_[argument];
  const int64_t work = integers_[step.work];
  if (host_.is_profiling()) {
    next = arguments.begin();
    for (const Launch& launch : step.launches) {
      host_.profile(launch.label, [&] { start({&launch, 1}, next, work); });
      next += launch.arguments.size();
    }
  } else {
    start(step.launches, arguments.begin(), work);
  }
  if (fault_) throw std::out_of_range("an index is out of range, or an integer was divided by zero");
}

void Executor::start(std::span<const Launch> launches, int64_t* arguments, int64_t work) {
  Region region(launches, integers(), arguments);
  if (work < kParallelWork)
    region.run(0, 1);
  else
    host_.run_parallel(region, integers_[kThreadCount]);
}

void Executor::execute(const ForbidRetry&) { may_retry_ = false; }

void Executor::execute(const CopyInto& step) { host_.copy_into(step.target, step.source); }

void Executor::execute(const BumpVersions& step) { host_.bump_versions(step.tensors); }

void Executor::execute(const Release& step) {
  for (Value value : step.values) host_.release(value);
}

void Executor::execute(const ReadFlag& step) {
  integers_[step.result] = *reinterpret_cast<const uint8_t*>(integers_[step.address]) != 0;
}

void Executor::execute(const Repeat& step) {
  Arena* const outer = std::exchange(arena_, &arena_->nested());
  int64_t& trips = integers_[step.result] = 0;
  for (bool again = true; again && trips < integers_[step.count]; again = integers_[step.again]) {
    execute(step.steps);
    if (++trips % kTripsPerPoll == 0 && may_retry_) host_.poll_interrupts();
  }
  arena_ = outer;
}

TorchHost& Executor::torch() {
  if (!torch_) throw std::runtime_error("this plan calls into torch, which its host does not have");
  return *torch_;
}

void Executor::execute(const Wrap& step) {
  void* memory = reinterpret_cast<void*>(integers_[step.address]);
  torch().wrap(step.result, memory, step.dtype, LayoutValues(step.layout, integers()));
}

void Executor::execute(const CallTorch& step) { torch().call_torch(step, integers()); }

void Executor::execute(const LaunchTriton& step) { torch().launch_triton(step, integers()); }

void Executor::execute(const GetItem& step) { torch().get_item(step); }

void Executor::execute(const ReadSize& step) { integers_[step.result] = torch().read_size(step.tensor, step.dim); }

void Executor::execute(const Expect& step) { torch().expect(step, LayoutValues(step.layout, integers()), integers()); }

}  // namespace pycompile
