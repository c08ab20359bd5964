// The state of the mock's GPUs, which its driver, runtime and libraries share.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>

struct CUstream_st {
  int device;
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  unsigned long long capture_id = 0;
  size_t captured_nodes = 0;
  std::atomic<long> operations = 0;  // launches and copies that were not captured
};

namespace mock {

constexpr int device_count = 2;
constexpr int largest_shared_memory = 227 << 10;
constexpr size_t memory_bytes = size_t(80) << 30;

inline thread_local int current_device = 0;
inline thread_local bool has_context = false;
inline thread_local cudaError_t last_error = cudaSuccess;
inline std::atomic<bool> is_active[device_count];

// Gives this thread the primary context of a device.
inline void activate(int device) {
  current_device = device;
  is_active[device] = has_context = true;
}

inline cudaError_t fail(cudaError_t error) { return last_error = error; }

int attribute(cudaDeviceAttr which);

// Accounts for a copy or a library's work on a stream, where null is the current device's default stream.
cudaError_t enqueue(cudaStream_t stream);

// Accounts for a kernel. Like CUDA, it refuses an empty or oversized launch, and another device's stream.
cudaError_t launch(cudaStream_t stream, dim3 grid, dim3 block, size_t shared_memory);

}  // namespace mock
