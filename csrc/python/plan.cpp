// Runs a plan: the flat list of kernel calls, library calls, allocations and size arithmetic that a graph becomes.
// `pycompile.runtime.plan` documents the steps.
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <span>
#include <thread>
#include <utility>

#include "../runtime/sizes.h"
#include "tensor.h"

namespace pycompile {
namespace {

using Kernel = void (*)(int64_t* arguments, int64_t thread, int64_t count);

// Below this much work, waking other threads costs more than it saves.
constexpr int64_t kParallelWork = 1 << 16;
constexpr int kSpins = 2000;
constexpr size_t kAlignment = 64, kHugePage = 1 << 21;
// Integer registers that the launcher fills in.
enum { kFaultAddress, kThreadCount };

// Memory for intermediates. The largest block seen is kept between calls, so that its pages stay mapped, until many
// calls in a row have left much of it unused.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  ~Arena() {
    if (block_.size > spare.size) std::swap(block_, spare);
    std::free(block_.memory);
    const bool is_oversized = spare.size > needed_ + std::max(needed_ / 4, kToleratedExcess);
    oversized_calls = is_oversized ? oversized_calls + 1 : 0;
    if (oversized_calls >= kMaxOversizedCalls) release_spare();
  }
  void* reserve(size_t size) {
    needed_ = size;
    std::swap(block_, spare);
    if (block_.size < size || !block_.memory) {
      std::free(std::exchange(block_, {}).memory);
      const size_t page = size < 2 * kHugePage ? kAlignment : kHugePage, whole = (size / page + 1) * page;
      block_.memory = std::aligned_alloc(page, whole);
      if (!block_.memory) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)  // With small pages, the parts of a packed block collide in the cache.
      if (page == kHugePage) madvise(block_.memory, whole, MADV_HUGEPAGE);
#endif
      block_.size = size;
    }
    return block_.memory;
  }
  static void release_spare() { std::free(std::exchange(spare, {}).memory); }

 private:
  struct Block {
    void* memory;
    size_t size;
  };
  static constexpr size_t kToleratedExcess = 32 << 20;  // bytes
  static constexpr int kMaxOversizedCalls = 100;

  // The GIL protects these two.
  static inline Block spare{};
  static inline int oversized_calls = 0;
  Block block_{};
  size_t needed_ = 0;
};

struct Launch {
  bool waits;  // for the launches before it
  int kernel;
  std::vector<int> arguments;
  py::object label;
};

// A named range, for an observer if there is one, or else for torch's profiler if that is running.
class Label {
 public:
  explicit Label(py::handle name) {
    if (!is_wanted()) return;
    range_ = observer ? py::handle(observer)(name)
                      : py::module_::import("torch._C._profiler").attr("_RecordFunctionFast")(name);
    range_.attr("__enter__")();
  }
  Label(const Label&) = delete;
  ~Label() {
    if (!range_) return;
    py::error_scope pending;
    Py_XDECREF(PyObject_CallMethod(range_.ptr(), "__exit__", "OOO", Py_None, Py_None, Py_None));
  }

  static bool is_wanted() { return observer || PyDict_GetItem(profiler_globals, flag_name) == Py_True; }
  static inline PyObject *profiler_globals, *flag_name, *observer;

 private:
  py::object range_;
};

struct Step {
  enum Kind { Compute, Unbox, Box, Address, Reserve, Allocate, Wrap, View, Expect, Call, Run, Release } kind;
  std::vector<int> slots;
  std::vector<int> layout;  // registers of the sizes, then of the strides
  SizeProgram program;
  std::vector<Launch> launches;
  size_t argument_count = 0;
};

// Kernels that share one parallel region.
struct Region {
  std::span<const Launch> launches;
  const int64_t* integers;
  int64_t* arguments;
  alignas(64) std::atomic<int64_t> arrivals = 0;

  void run(int thread, int count) {
    int64_t *next = arguments, expected = 0;
    for (const Launch& launch : launches) {
      if (count > 1 && launch.waits) meet(expected += count);
      reinterpret_cast<Kernel>(integers[launch.kernel])(next, thread, count);
      next += launch.arguments.size();
    }
  }

  // OpenMP's barrier makes a system call each time. Yielding lets a thread that has no core of its own catch up.
  void meet(int64_t expected) {
    arrivals.fetch_add(1, std::memory_order_release);
    for (int spins = 0; arrivals.load(std::memory_order_acquire) < expected; spins += spins < kSpins) {
      if (spins == kSpins) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
  }
};

class Plan {
 public:
  Plan(std::vector<int64_t> integers, std::vector<py::object> objects, size_t inputs, const py::list& steps,
       std::vector<int> outputs, py::object label)
      : integers_(std::move(integers)),
        objects_(std::move(objects)),
        inputs_(inputs),
        outputs_(std::move(outputs)),
        label_(std::move(label)) {
    for (py::handle source : steps) steps_.push_back(parse(source.cast<py::tuple>()));
  }

  // With `owner`, a list that holds the inputs, each input is freed as soon as the plan is past it.
  py::object run(PyObject* const* inputs, size_t count, PyObject* owner) const {
    if (count != inputs_) throw std::invalid_argument("a plan was given the wrong number of inputs");
    Label label(label_);
    State state(*this);
    for (size_t slot = 0; slot < objects_.size(); ++slot)
      state.objects[slot] = Py_NewRef(slot < count ? inputs[slot] : objects_[slot].ptr());
    if (owner) PyList_SetSlice(owner, 0, count, nullptr);
    for (const Step& step : steps_) execute(step, state);
    py::tuple results(outputs_.size());
    for (size_t index = 0; index < outputs_.size(); ++index)
      PyTuple_SET_ITEM(results.ptr(), index, Py_NewRef(state.objects[outputs_[index]]));
    return results;
  }

 private:
  struct State {
    explicit State(const Plan& plan) : integers(plan.integers_.size()), objects(plan.objects_.size()) {
      std::copy(plan.integers_.begin(), plan.integers_.end(), integers.begin());
      integers[kFaultAddress] = reinterpret_cast<int64_t>(&fault);
      integers[kThreadCount] = thread_count();
    }
    ~State() {
      if (had_grad) set_grad_enabled(true);
    }

    Arena arena;
    Scratch<int64_t> integers;
    Registers objects;
    int64_t fault = 0;
    bool had_grad = false;  // it is switched off at the first step that autograd could notice
  };

  static Step parse(const py::tuple& source) {
    Step step;
    step.kind = parse_name<Step::Kind>(source[0].cast<std::string>(),
                                       {"compute", "unbox", "box", "address", "reserve", "allocate", "wrap", "view",
                                        "expect", "call", "run", "release"});
    step.slots = source[1].cast<std::vector<int>>();
    if (step.kind == Step::Compute) {
      step.program = SizeProgram(source[2].cast<SizeProgram::Source>());
    } else if (step.kind == Step::Run) {
      using Source = std::tuple<bool, int, std::vector<int>, py::object>;
      for (auto& [waits, kernel, arguments, label] : source[2].cast<std::vector<Source>>()) {
        step.argument_count += arguments.size();
        step.launches.push_back({waits, kernel, std::move(arguments), label});
      }
    } else {
      step.layout = source[2].cast<std::vector<int>>();
    }
    return step;
  }

  static void execute(const Step& step, State& state) {
    auto& [arena, integers, objects, fault, had_grad] = state;
    const std::vector<int>& slots = step.slots;
    if (step.kind >= Step::View && step.kind <= Step::Call && !had_grad && (had_grad = grad_enabled()))
      set_grad_enabled(false);
    Scratch<int64_t, 16> numbers(step.layout.size());
    for (size_t index = 0; index < step.layout.size(); ++index) numbers[index] = integers[step.layout[index]];
    int64_t rank = step.layout.size() / 2;
    Layout layout{rank, numbers.begin(), numbers.begin() + rank};
    switch (step.kind) {
      case Step::Compute:
        if (!step.program.run(integers.begin())) throw std::overflow_error("a size is out of range");
        break;
      case Step::Unbox:
        integers[slots[0]] = py::handle(objects[slots[1]]).cast<int64_t>();
        break;
      case Step::Box:
        objects.set(slots[0], py::int_(integers[slots[1]]));
        break;
      case Step::Address:
        integers[slots[0]] = address_of(objects[slots[1]]);
        break;
      case Step::Reserve:
        integers[slots[0]] = reinterpret_cast<int64_t>(arena.reserve(integers[slots[1]]));
        break;
      case Step::Allocate:
        objects.set(slots[0], Tensor::allocate(layout, slots[1], slots[2]));
        break;
      case Step::Wrap:
        objects.set(slots[0], Tensor::over(reinterpret_cast<void*>(integers[slots[2]]), layout, slots[1]));
        break;
      case Step::View:
        objects.set(slots[0], Tensor(objects[slots[1]]).view(layout, integers[slots[2]]));
        break;
      case Step::Expect:
        if (!has_strides(objects[slots[0]], layout, slots[1]) || aliases_operand(slots, state))
          objects.set(slots[0], Tensor::allocate(layout, slots[1], Tensor(objects[slots[0]]).device())
                                    .attr("copy_")(py::handle(objects[slots[0]])));
        break;
      case Step::Call: {
        Scratch<PyObject*, 16> arguments(slots.size() - 2);
        for (size_t index = 2; index < slots.size(); ++index) arguments[index - 2] = objects[slots[index]];
        objects.set(slots[0],
                    own(PyObject_Vectorcall(objects[slots[1]], arguments.begin(), slots.size() - 2, nullptr)));
        break;
      }
      case Step::Run:
        launch(step, integers.begin());
        if (fault) throw std::out_of_range("an index is out of range, or an integer was divided by zero");
        break;
      case Step::Release:
        for (int slot : slots) Py_CLEAR(objects[slot]);
        break;
    }
  }

  // Some tensors, such as the zeros of forward-mode autograd, have elements but no memory.
  static int64_t address_of(PyObject* object) {
    Tensor tensor(object);
    char* data = tensor.data();
    if (Layout layout = data ? Layout{} : tensor.layout();
        !data && !std::count(layout.sizes, layout.sizes + layout.rank, 0))
      throw std::runtime_error("a tensor has no memory");
    return reinterpret_cast<int64_t>(data);
  }

  // Strides can be put right with a copy. Anything else that differs from the promise is an error.
  static bool has_strides(PyObject* object, Layout promised, int32_t dtype) {
    if (object == Py_None) throw std::runtime_error("an operator returned None in place of a tensor");
    Tensor tensor(object);
    Layout actual = tensor.layout();
    if (tensor.dtype() != dtype ||
        !std::equal(actual.sizes, actual.sizes + actual.rank, promised.sizes, promised.sizes + promised.rank))
      throw std::runtime_error("an operator's result does not have the shape or dtype that its rule promised");
    for (int64_t dim = 0; dim < actual.rank; ++dim)
      if (actual.sizes[dim] > 1 && actual.strides[dim] != promised.strides[dim]) return false;
    return true;
  }

  // Some operators return their argument, or a view of it, though their schema promises a new tensor.
  static bool aliases_operand(const std::vector<int>& slots, State& state) {
    for (size_t index = 2; index < slots.size(); index += 2) {
      const int64_t distance = reinterpret_cast<int64_t>(Tensor(state.objects[slots[0]]).data()) -
                               reinterpret_cast<int64_t>(Tensor(state.objects[slots[index]]).data());
      if (distance >= 0 && distance < state.integers[slots[index + 1]]) return true;
    }
    return false;
  }

  static void launch(const Step& step, const int64_t* integers) {
    Scratch<int64_t> arguments(step.argument_count);
    int64_t* next = arguments.begin();
    for (const Launch& launch : step.launches)
      for (int slot : launch.arguments) *next++ = integers[slot];
    const int64_t work = integers[step.slots[0]];
    if (!Label::is_wanted()) return start({step.launches, integers, arguments.begin()}, work);
    next = arguments.begin();
    for (const Launch& launch : step.launches) {
      Label label(launch.label);
      start({{&launch, 1}, integers, std::exchange(next, next + launch.arguments.size())}, work);
    }
  }

  static void start(Region&& region, int64_t work) {
    const int64_t* integers = region.integers;
    if (work < kParallelWork) return region.run(0, 1);
    py::gil_scoped_release unlocked;
    if (integers[kThreadCount] == 1) return region.run(0, 1);
    auto share = [](void* data) { static_cast<Region*>(data)->run(openmp().thread(), openmp().count()); };
    openmp().parallel(share, &region, integers[kThreadCount], 0);
  }

  std::vector<int64_t> integers_;
  std::vector<py::object> objects_;
  size_t inputs_;
  std::vector<int> outputs_;
  py::object label_;
  std::vector<Step> steps_;
};

const Plan& plan_in(PyObject* capsule) { return *static_cast<Plan*>(PyCapsule_GetPointer(capsule, nullptr)); }

PyObject* run(PyObject* self, PyObject* const* inputs, Py_ssize_t count) {
  return for_python([&] { return plan_in(self).run(inputs, count, nullptr); });
}

PyObject* consume(PyObject* self, PyObject* inputs) {
  return for_python([&] {
    if (!PyList_Check(inputs)) throw std::invalid_argument("expected a list of inputs");
    return plan_in(self).run(PySequence_Fast_ITEMS(inputs), PyList_GET_SIZE(inputs), inputs);
  });
}

PyMethodDef run_definition = {"run", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(run)), METH_FASTCALL,
                              nullptr};
PyMethodDef consume_definition = {"consume", consume, METH_O, nullptr};

}  // namespace

void bind_plans(py::module_& module) {
  module.def(
      "load_plan",
      [](std::vector<int64_t> integers, std::vector<py::object> objects, size_t inputs, const py::list& steps,
         std::vector<int> outputs, py::object label, bool consuming) {
        if (!Label::profiler_globals) {
          Label::flag_name = PyUnicode_InternFromString("_is_profiler_enabled");
          Label::profiler_globals = PyModule_GetDict(py::module_::import("torch.autograd.profiler").ptr());
        }
        auto* plan = new Plan(std::move(integers), std::move(objects), inputs, steps, std::move(outputs), label);
        py::capsule owner(plan, [](void* pointer) { delete static_cast<Plan*>(pointer); });
        return own(PyCFunction_New(consuming ? &consume_definition : &run_definition, owner.ptr()));
      },
      "A function that runs the plan. A consuming one takes its inputs in a list, which it empties.");
  module.def(
      "observe",
      [](py::object observer) { Py_XSETREF(Label::observer, observer.is_none() ? nullptr : observer.release().ptr()); },
      "Sets a function from the label of a plan or a launch to a context manager to run it in, or None.");
  module.def("release_arena", Arena::release_spare);
}

}  // namespace pycompile
