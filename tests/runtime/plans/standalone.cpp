// Runs a plan with neither Python nor torch, in the current folder. It reads the file `image`, and writes the memory
// of result n to the file `result<n>`.
//
//   standalone THREADS [function LIBRARY NAME | size NUMBER | tensor FILE]...
#include <dlfcn.h>

#include <cstdio>
#include <fstream>
#include <iterator>
#include <memory>
#include <string>
#include <thread>

#include "runtime/executor.h"

using namespace pycompile;

namespace {

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

struct Slot {
  int64_t number = 0;
  std::shared_ptr<std::string> memory;
  int64_t offset = 0;  // bytes
  int32_t element_bytes = 4;
};

class PlainHost final : public Host {
 public:
  explicit PlainHost(int threads) : threads_(threads) {}

  int64_t thread_count() override { return threads_; }
  void run_parallel(Region& region, int64_t threads) override {
    std::vector<std::thread> team;
    for (int thread = 0; thread < threads; ++thread) team.emplace_back(&Region::run, &region, thread, threads);
    for (std::thread& member : team) member.join();
    std::printf("a region on %d threads\n", int(threads));
  }

  int64_t read_number(Value number) override { return values[number].number; }
  void* read_address(Value tensor) override { return values[tensor].memory->data() + values[tensor].offset; }
  void allocate(Value result, ElementType dtype, Device, Layout layout) override {
    int64_t elements = 1;
    for (int dim = 0; dim < layout.rank; ++dim) elements += (layout.sizes[dim] - 1) * layout.strides[dim];
    values[result] = {0, std::make_shared<std::string>(elements * dtype.bytes, '\xff'), 0, dtype.bytes};
  }
  void view(Value result, Value base, int64_t offset, Layout) override {
    values[result] = values[base];
    values[result].offset += offset * values[base].element_bytes;
  }
  void release(Value value) override { values[value] = {}; }

  void load_constant(Value, Constant) override { throw std::runtime_error("this host has no constants"); }
  void draw_seed(Value, Device) override { throw std::runtime_error("this host has no generator"); }
  void copy_into(Value, Value) override { throw std::runtime_error("this host keeps no layouts"); }

  std::vector<Slot> values;

 private:
  int threads_;
};

void run(const std::vector<std::string>& words) {
  PlainHost host(std::stoi(words.at(0)));
  std::vector<int64_t> functions;
  for (size_t at = 1; at < words.size();) {
    const std::string& kind = words[at++];
    const std::string& first = words.at(at++);
    if (kind == "function") {
      void* library = dlopen(first.c_str(), RTLD_NOW);
      if (!library) throw std::runtime_error(dlerror());
      functions.push_back(reinterpret_cast<int64_t>(dlsym(library, words.at(at++).c_str())));
    } else if (kind == "size") {
      host.values.push_back({std::stoll(first), nullptr});
    } else {
      host.values.push_back({0, std::make_shared<std::string>(read_file(first))});
    }
  }
  const Plan plan = Plan::decode(read_file("image"), functions, /*constant_count=*/INT32_MAX);
  host.values.resize(plan.value_count);
  ArenaCache arenas;
  Executor(plan, arenas, host).run();
  for (size_t index = 0; index < plan.results.size(); ++index) {
    const Slot& result = host.values[plan.results[index].number];
    std::ofstream("result" + std::to_string(index), std::ios::binary) << result.memory->substr(result.offset);
  }
}

}  // namespace

int main(int count, char** words) {
  try {
    run({words + 1, words + count});
  } catch (const std::exception& error) {
    std::puts(error.what());
    return 1;
  }
}
