// Runs plans. Nothing in this folder depends on Python or on torch.
#pragma once

#include <stdexcept>

#include "arena.h"
#include "host.h"
#include "plan.h"
#include "scratch.h"

namespace pycompile {

// The condition of an `Assume` step does not hold.
struct AssumptionFailed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// One call of a plan. The host puts the arguments into the first value registers, and afterwards reads `plan.results`.
class Executor {
 public:
  // Without `torch`, a step that needs it throws.
  Executor(const Plan& plan, ArenaCache& arenas, Host& host, TorchHost* torch = nullptr);

  void run() { execute(plan_.steps); }
  const int64_t* integers() { return integers_.begin(); }
  // After `run` has thrown: whether the inputs are as they were.
  bool may_retry() const { return may_retry_; }

 private:
  void execute(const std::vector<Step>& steps);
  void execute(const Compute& step);
  void execute(const Assume& step);
  void execute(const ReadNumber& step);
  void execute(const ReadAddress& step);
  void execute(const ReserveArena& step);
  void execute(const LoadConstant& step);
  void execute(const Allocate& step);
  void execute(const AllocateOrReuse& step);
  void execute(const View& step);
  void execute(const DrawSeed& step);
  void execute(const Run& step);
  void execute(const ForbidRetry& step);
  void execute(const CopyInto& step);
  void execute(const BumpVersions& step);
  void execute(const Release& step);
  void execute(const ReadFlag& step);
  void execute(const Repeat& step);
  void execute(const Wrap& step);
  void execute(const CallTorch& step);
  void execute(const LaunchTriton& step);
  void execute(const GetItem& step);
  void execute(const ReadSize& step);
  void execute(const Expect& step);

  void start(std::span<const Launch> launches, int64_t* arguments, int64_t work);
  TorchHost& torch();

  const Plan& plan_;
  Host& host_;
  TorchHost* torch_;
  Arena outermost_arena_;
  Arena* arena_ = &outermost_arena_;  // that of the steps which are running
  Scratch<int64_t> integers_;
  int64_t fault_ = 0;  // a kernel sets it, in place of a trap
  bool may_retry_ = true;
};

}  // namespace pycompile
