// Loads and launches cubins through the CUDA driver, which is looked up when it is first needed.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace pycompile {

// A kernel's machine code on one device. It is never unloaded, since a CUDA graph may still hold it.
class CudaFunction {
 public:
  CudaFunction() = default;
  // Code that `waits` for the kernels before it by itself is started while they still run.
  CudaFunction(int32_t device, const std::string& cubin, const std::string& entry, uint32_t threads,
               uint32_t shared_bytes, bool waits);

  explicit operator bool() const { return handle_ != nullptr; }
  int32_t device() const { return device_; }

  // Any thread may call it, whichever device is current there. Each argument is one 64-bit word.
  void launch(int64_t programs, std::span<const int64_t> arguments, void* stream) const;

 private:
  void* handle_ = nullptr;
  void* context_ = nullptr;
  int32_t device_ = 0;
  uint32_t threads_ = 0;
  uint32_t shared_bytes_ = 0;
  bool starts_early_ = false;
};

// The variants of a kernel's machine code, as `pycompile.runtime.gpu.triton_kernels` describes them.
class CudaKernel {
 public:
  struct Variant {
    bool is_aligned;
    bool is_wide;
  };
  struct Code {
    CudaFunction function;  // empty until the host has provided it
    size_t configuration;   // which of a launch's numbers of programs belongs to its block sizes
  };

  // `multiples` holds a power of two for each argument.
  CudaKernel(std::vector<int64_t> multiples, int64_t narrow_indices)
      : multiples_(std::move(multiples)), narrow_indices_(narrow_indices) {}

  Variant variant_for(std::span<const int64_t> arguments, int64_t largest_index) const;
  Code& operator[](Variant variant) { return code_[2 * variant.is_wide + variant.is_aligned]; }

 private:
  std::vector<int64_t> multiples_;
  int64_t narrow_indices_;
  std::array<Code, 4> code_{};
};

}  // namespace pycompile
