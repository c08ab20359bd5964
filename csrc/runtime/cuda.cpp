#include "cuda.h"

#include <dlfcn.h>

#include <stdexcept>

#include "scratch.h"

namespace pycompile {
namespace {

// Triton appends pointers to scratch memory, whose number goes by its release. Our kernels use none, and the driver
// reads only as many arguments as a function has.
constexpr size_t kHiddenArguments = 4;
constexpr uint32_t kDefaultSharedBytes = 48 << 10;  // a function has to opt in to more
constexpr int kMaxDynamicSharedBytes = 8;           // a `CUfunction_attribute`
constexpr int kProgrammaticSerialization = 6;       // a `CUlaunchAttributeID`
constexpr int kFirstToRecordEarlyStarts = 12030;    // the driver's version

// As `cuda.h` of the toolkit declares them. Every handle is a pointer, and a device is an `int`.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Driver {
  int (*cuInit)(unsigned flags);
  int (*cuDriverGetVersion)(int* version);
  int (*cuGetErrorString)(int status, const char** text);
  int (*cuDeviceGet)(int* device, int ordinal);
  int (*cuDevicePrimaryCtxRetain)(void** context, int device);
  int (*cuCtxGetCurrent)(void** context);
  int (*cuCtxSetCurrent)(void* context);
  int (*cuCtxGetDevice)(int* device);
  int (*cuModuleLoadData)(void** module, const void* image);
  int (*cuModuleGetFunction)(void** function, void* module, const char* name);
  int (*cuFuncSetAttribute)(void* function, int attribute, int value);
  int (*cuLaunchKernelEx)(const LaunchConfig* config, void* function, void** arguments, void** extra);
};

Driver find_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  if (!library) throw std::runtime_error(std::string("the CUDA driver cannot be loaded: ") + dlerror());
  Driver found;
#define FIND(name)                                                                   \
  if (!(found.name = reinterpret_cast<decltype(found.name)>(dlsym(library, #name)))) \
  throw std::runtime_error("the CUDA driver lacks " #name)
  FIND(cuInit);
  FIND(cuDriverGetVersion);
  FIND(cuGetErrorString);
  FIND(cuDeviceGet);
  FIND(cuDevicePrimaryCtxRetain);
  FIND(cuCtxGetCurrent);
  FIND(cuCtxSetCurrent);
  FIND(cuCtxGetDevice);
  FIND(cuModuleLoadData);
  FIND(cuModuleGetFunction);
  FIND(cuFuncSetAttribute);
  FIND(cuLaunchKernelEx);
#undef FIND
  return found;
}

const Driver& driver() {
  static const Driver found = find_driver();
  return found;
}

void check(int status, const char* action) {
  if (status == 0) return;
  const char* text = nullptr;
  driver().cuGetErrorString(status, &text);
  throw std::runtime_error(std::string("CUDA error: ") + (text ? text : "unknown") + " (while " + action + ")");
}

int device_handle(int32_t ordinal) {
  int device;
  check(driver().cuDeviceGet(&device, ordinal), "looking for a device");
  return device;
}

// Makes a device's primary context current for a while. A new thread has no context, and torch's current device is
// the current context's, so it must be put back. Another context of the same device, such as a green one, is kept.
// A thread without a context is on the first device, and keeps that one's as after any of torch's own kernels: cuBLAS
// warns if it finds none.
class OnDevice {
 public:
  OnDevice(int32_t device, void* primary) {
    check(driver().cuCtxGetCurrent(&before_), "asking for the context");
    if (before_ == primary) return;
    if (int current; before_ && driver().cuCtxGetDevice(&current) == 0 && current == device_handle(device)) return;
    check(driver().cuCtxSetCurrent(primary), "switching to a device");
    must_restore_ = before_ || device != 0;
  }
  OnDevice(const OnDevice&) = delete;
  ~OnDevice() {
    if (must_restore_) driver().cuCtxSetCurrent(before_);
  }

 private:
  void* before_ = nullptr;
  bool must_restore_ = false;
};

}  // namespace

CudaFunction::CudaFunction(int32_t device, const std::string& cubin, const std::string& entry, uint32_t threads,
                           uint32_t shared_bytes, bool waits)
    : device_(device), threads_(threads), shared_bytes_(shared_bytes) {
  check(driver().cuInit(0), "starting the driver");
  int version;
  check(driver().cuDriverGetVersion(&version), "starting the driver");
  starts_early_ = waits && version >= kFirstToRecordEarlyStarts;
  check(driver().cuDevicePrimaryCtxRetain(&context_, device_handle(device)), "creating a context");
  OnDevice scope(device_, context_);
  void* module;
  check(driver().cuModuleLoadData(&module, cubin.data()), "loading a kernel");
  check(driver().cuModuleGetFunction(&handle_, module, entry.c_str()), "loading a kernel");
  if (shared_bytes > kDefaultSharedBytes)
    check(driver().cuFuncSetAttribute(handle_, kMaxDynamicSharedBytes, shared_bytes), "asking for shared memory");
}

void CudaFunction::launch(int64_t programs, std::span<const int64_t> arguments, void* stream) const {
  if (programs > INT32_MAX) throw std::overflow_error("a kernel needs more programs than CUDA can launch");
  static const int64_t null = 0;
  Scratch<const int64_t*> pointers(arguments.size() + kHiddenArguments);
  const int64_t** next = pointers.begin();
  for (const int64_t& argument : arguments) *next++ = &argument;
  std::fill(next, pointers.end(), &null);
  static constexpr LaunchAttribute early{kProgrammaticSerialization, {1}};
  const LaunchConfig config{{unsigned(programs), 1, 1}, {threads_, 1, 1}, shared_bytes_, stream, &early, starts_early_};
  OnDevice scope(device_, context_);
  check(driver().cuLaunchKernelEx(&config, handle_, reinterpret_cast<void**>(const_cast<int64_t**>(pointers.begin())),
                                  nullptr),
        "launching a kernel");
}

CudaKernel::Variant CudaKernel::variant_for(std::span<const int64_t> arguments, int64_t largest_index) const {
  if (arguments.size() != multiples_.size()) throw std::invalid_argument("a kernel takes another number of arguments");
  int64_t remainders = 0;
  for (size_t index = 0; index < arguments.size(); ++index) remainders |= arguments[index] & (multiples_[index] - 1);
  return {remainders == 0, largest_index >= narrow_indices_};
}

}  // namespace pycompile
