// The C interface of an exported model: checks the arguments, picks a variant, and has the executor run its plan.
#pragma GCC visibility push(default)
#include "model.h"
#pragma GCC visibility pop

#include <sched.h>

#include <algorithm>
#include <list>
#include <set>
#include <string>

#include "../runtime/executor.h"
#include "description.h"
#include "host.h"
#include "processor.h"
#include "weights.h"

namespace pycompile::exported {
namespace {

using Tensors = std::span<const pycompile_tensor>;

constexpr int kMaxThreads = 1024;
constexpr const char* kDtypeNames[] = {"float32", "float64", "float16", "bfloat16", "int8",
                                       "int16",   "int32",   "int64",   "uint8",    "bool"};

thread_local std::string last_error;

[[noreturn]] void refuse(const std::string& cause) { throw std::invalid_argument(cause); }

std::string dtype_name(int32_t dtype) {
  const bool is_known = dtype >= PYCOMPILE_FLOAT32 && dtype <= PYCOMPILE_BOOL;
  return is_known ? kDtypeNames[dtype - PYCOMPILE_FLOAT32] : "the unknown dtype " + std::to_string(dtype);
}

int processor_count() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : kMaxThreads;
}

const Target& best_target() {
  for (const Target& target : kDescription.targets)
    if (std::ranges::all_of(target.features, has_feature)) return target;
  const std::string least = *kDescription.targets.end()[-1].features.begin();
  throw std::runtime_error("this processor lacks " + least + ", the least that the model was exported for");
}

void check_count(const char* what, size_t wanted, int given, const void* tensors) {
  if (given < 0 || size_t(given) != wanted)
    refuse("the model has " + std::to_string(wanted) + " " + what + ", not " + std::to_string(given));
  if (wanted && !tensors) refuse(std::string("the array of ") + what + " is null");
}

void check_input(const Input& wanted, const pycompile_tensor& given) {
  auto refuse_input = [&](const std::string& cause) { refuse(std::string("the input ") + wanted.name + cause); };
  if (given.dtype != wanted.dtype)
    refuse_input(" must have dtype " + dtype_name(wanted.dtype) + ", not " + dtype_name(given.dtype));
  if (given.rank != wanted.rank)
    refuse_input(" must have rank " + std::to_string(wanted.rank) + ", not " + std::to_string(given.rank));
  if (!given.data && !std::count(given.sizes, given.sizes + given.rank, 0)) refuse_input(" has null for its data");
  if (reinterpret_cast<uintptr_t>(given.data) % wanted.element_bytes) refuse_input(" is not aligned for its dtype");
}

std::string describe_sizes(Tensors inputs) {
  std::string text;
  for (size_t at = 0; at < inputs.size(); ++at) {
    text += (at ? ", " : "") + std::string(kDescription.inputs.begin()[at].name) + " [";
    for (int dim = 0; dim < inputs[at].rank; ++dim) text += (dim ? ", " : "") + std::to_string(inputs[at].sizes[dim]);
    text += "]";
  }
  return text;
}

// The memory of a contiguous result. It is copied if it starts inside a block, or another result has taken the block.
Memory take(const Slot& result) {
  if (result.owner && result.owner->get() == result.data) return std::move(*result.owner);
  int64_t bytes = result.element_bytes;
  for (int64_t size : result.sizes) bytes *= size;
  Memory copy = allocate_bytes(bytes);
  std::memcpy(copy.get(), result.data, bytes);
  return copy;
}

// What a calling thread needs for itself, and leaves for the next call: the arena.
class Contexts {
 public:
  class Loan {
   public:
    explicit Loan(Contexts& owner) : owner_(owner) {
      const std::lock_guard lock(owner.mutex_);
      if (owner.idle_.empty()) owner.idle_.emplace_front();
      held_.splice(held_.begin(), owner.idle_, owner.idle_.begin());
    }
    ~Loan() {
      const std::lock_guard lock(owner_.mutex_);
      owner_.idle_.splice(owner_.idle_.begin(), held_);
    }
    ArenaCache& arenas() { return held_.front(); }

   private:
    Contexts& owner_;
    std::list<ArenaCache> held_;
  };

 private:
  std::mutex mutex_;
  std::list<ArenaCache> idle_;
};

// A variant whose plans are decoded, and whose weights have addresses.
class LoadedVariant {
 public:
  LoadedVariant(const Variant& variant, const Weights& weights) : variant_(variant), weights_(weights) {
    std::vector<int64_t> functions;
    for (Function* function : variant.functions) functions.push_back(reinterpret_cast<int64_t>(function));
    for (const Binding& binding : variant.constants) constants_.push_back(bound(binding, {}, {}));
    sizes_ = Plan::decode({variant.sizes.bytes, size_t(variant.sizes.size)}, {}, 0);
    plan_ = Plan::decode({variant.plan.bytes, size_t(variant.plan.size)}, functions, constants_.size());
  }

  int64_t equalities() const { return std::ranges::count(variant_.conditions, Condition::kZero, &Condition::relation); }

  // The first condition that the inputs' sizes fail, or else null. It fills in `numbers` for `run`.
  const char* objection(Tensors inputs, Pool& pool, std::vector<int64_t>& numbers, bool only_equalities = false) const {
    PlainHost host(sizes_.value_count, {}, pool);
    Value next = 0;
    for (const pycompile_tensor& input : inputs)
      for (int dim = 0; dim < input.rank; ++dim) host[next++].number = input.sizes[dim];
    ArenaCache unused;
    Executor executor(sizes_, unused, host);
    try {
      executor.run();
    } catch (const std::overflow_error&) {
      return "no size is too large or too small to compute with";
    }
    numbers.clear();
    for (const Operand& result : sizes_.results) numbers.push_back(executor.integers()[result.number]);
    for (const int64_t* number = numbers.data(); const Condition& condition : variant_.conditions) {
      const bool holds[] = {*number == 0, *number != 0, *number >= 0};
      ++number;
      if (only_equalities && condition.relation != Condition::kZero) continue;
      if (!holds[condition.relation]) return condition.text;
    }
    return nullptr;
  }

  void run(Tensors inputs, std::span<const int64_t> numbers, Pool& pool, ArenaCache& arenas,
           pycompile_tensor* outputs) const {
    PlainHost host(plan_.value_count, constants_, pool);
    for (Value next = 0; const Binding& binding : variant_.parameters) host[next++] = bound(binding, inputs, numbers);
    try {
      Executor(plan_, arenas, host).run();
    } catch (const std::out_of_range& fault) {
      refuse(fault.what() + std::string(", or the model's own check of its values failed"));
    }
    std::vector<Memory> memories;
    for (const Operand& result : plan_.results) memories.push_back(take(host[result.number]));
    for (size_t at = 0; at < memories.size(); ++at) {
      const std::vector<int64_t>& sizes = host[plan_.results[at].number].sizes;
      outputs[at] = {memories[at].release(), kDescription.output_dtypes.begin()[at], int32_t(sizes.size()), {}};
      std::ranges::copy(sizes, outputs[at].sizes);
    }
  }

 private:
  Slot bound(const Binding& binding, Tensors inputs, std::span<const int64_t> numbers) const {
    Slot slot{.element_bytes = binding.element_bytes};
    if (binding.kind == Binding::kInput) slot.data = static_cast<char*>(inputs[binding.index].data);
    if (binding.kind == Binding::kWeight) slot.data = weights_.address(kDescription.chunks.begin()[binding.index]);
    if (binding.kind == Binding::kNumber) slot.number = numbers[binding.index];
    return slot;
  }

  const Variant& variant_;
  const Weights& weights_;
  std::vector<Slot> constants_;
  Plan sizes_, plan_;
};

// The file's header, and the tensors that the target reads.
std::vector<const Chunk*> chunks_of(const Target& target) {
  std::set<const Chunk*> chunks{kDescription.chunks.begin()};
  for (const Variant& variant : target.variants)
    for (List<Binding> bindings : {variant.parameters, variant.constants})
      for (const Binding& binding : bindings)
        if (binding.kind == Binding::kWeight) chunks.insert(kDescription.chunks.begin() + binding.index);
  return {chunks.begin(), chunks.end()};
}

class Model {
 public:
  Model(const std::string& folder, int threads)
      : weights_(folder + "/weights.safetensors", kDescription.file_bytes), pool_(threads) {
    const Target& target = best_target();
    weights_.verify(chunks_of(target), pool_);
    for (const Variant& variant : target.variants) variants_.emplace_back(variant, weights_);
  }

  void run(Tensors inputs, pycompile_tensor* outputs) {
    for (size_t at = 0; at < inputs.size(); ++at) check_input(kDescription.inputs.begin()[at], inputs[at]);
    std::vector<int64_t> numbers;
    for (const LoadedVariant& variant : variants_)
      if (!variant.objection(inputs, pool_, numbers))
        return variant.run(inputs, numbers, pool_, Contexts::Loan(contexts_).arenas(), outputs);
    // The general variant would object to a batch of 1, so the most special one that is meant for these sizes is asked.
    const LoadedVariant* nearest = &variants_.front();
    for (const LoadedVariant& variant : variants_)
      if (variant.equalities() > nearest->equalities() && !variant.objection(inputs, pool_, numbers, true))
        nearest = &variant;
    refuse("the model was not exported for the sizes " + describe_sizes(inputs) + ": it needs that " +
           nearest->objection(inputs, pool_, numbers));
  }

 private:
  Weights weights_;
  Pool pool_;
  Contexts contexts_;
  std::vector<LoadedVariant> variants_;
};

// Whether the call succeeded. No exception may reach C.
template <class Call>
bool succeeds(Call call) noexcept {
  try {
    call();
    return true;
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";
  } catch (const std::exception& error) {
    last_error = error.what();
  }
  return false;
}

}  // namespace
}  // namespace pycompile::exported

using namespace pycompile::exported;

pycompile_model* pycompile_create(const char* folder, int threads) {
  Model* model = nullptr;
  succeeds([&] {
    if (!folder) refuse("the folder is null");
    if (threads < 0 || threads > kMaxThreads) refuse("threads must be from 0 to " + std::to_string(kMaxThreads));
    model = new Model(folder, threads ? threads : processor_count());
  });
  return reinterpret_cast<pycompile_model*>(model);
}

int pycompile_run(pycompile_model* model, const pycompile_tensor* inputs, int input_count, pycompile_tensor* outputs,
                  int output_count) {
  return !succeeds([&] {
    if (!model) refuse("the model is null");
    check_count("inputs", kDescription.inputs.size(), input_count, inputs);
    check_count("outputs", kDescription.output_dtypes.size(), output_count, outputs);
    reinterpret_cast<Model*>(model)->run({inputs, size_t(input_count)}, outputs);
  });
}

const char* pycompile_last_error() { return last_error.c_str(); }

void pycompile_destroy(pycompile_model* model) { delete reinterpret_cast<Model*>(model); }
