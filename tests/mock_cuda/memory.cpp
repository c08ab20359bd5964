// The runtime's memory. A device's memory is only addresses: the host faults if it touches one, as it would with a
// GPU, and a copy from the device gives zeros.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "gpu.h"

using namespace mock;

namespace {

struct Allocation {
  size_t bytes;
  int device;
};

std::mutex mutex;
auto& allocations = *new std::map<const char*, Allocation>;  // never destroyed, since torch frees memory at exit
size_t used_bytes[device_count];

// The device that holds an address, or -1 for the host.
int device_of(const void* pointer) {
  std::lock_guard lock(mutex);
  auto address = static_cast<const char*>(pointer);
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return -1;
  auto [start, allocation] = *std::prev(after);
  return address < start + allocation.bytes ? allocation.device : -1;
}

}  // namespace

extern "C" {

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  std::lock_guard lock(mutex);
  activate(current_device);
  if (bytes > memory_bytes - used_bytes[current_device]) return fail(cudaErrorMemoryAllocation);
  *pointer = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  allocations[static_cast<char*>(*pointer)] = {bytes, current_device};
  used_bytes[current_device] += bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  std::lock_guard lock(mutex);
  activate(current_device);
  if (auto entry = allocations.extract(static_cast<char*>(pointer))) {
    used_bytes[entry.mapped().device] -= entry.mapped().bytes;
    munmap(pointer, entry.mapped().bytes);
  }
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  std::lock_guard lock(mutex);
  *total = memory_bytes;
  *free = memory_bytes - used_bytes[current_device];
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return posix_memalign(pointer, 4096, bytes) ? fail(cudaErrorMemoryAllocation) : cudaSuccess;
}

cudaError_t cudaFreeHost(void* pointer) {
  std::free(pointer);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->device = device_of(pointer);
  attributes->type = attributes->device < 0 ? cudaMemoryTypeUnregistered : cudaMemoryTypeDevice;
  return cudaSuccess;
}

// Triton asks this for a device's address of each tensor.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(value) = pointer;
  return device_of(reinterpret_cast<void*>(pointer)) < 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

cudaError_t cudaMemcpyAsync(void* target, const void*, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToHost) std::memset(target, 0, bytes);
  return enqueue(stream);
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(target, source, bytes, kind, nullptr);
  return cudaDeviceSynchronize();
}

cudaError_t cudaMemcpyPeerAsync(void*, int, const void*, int, size_t, cudaStream_t stream) { return enqueue(stream); }

cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) { return enqueue(stream); }
}
