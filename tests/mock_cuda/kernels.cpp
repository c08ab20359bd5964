// The runtime's launches of torch's own kernels, which nvcc spells with the undocumented functions here.
#include "gpu.h"

using namespace mock;

namespace {

thread_local cudaLaunchConfig_t pending;  // between `<<<...>>>` and the call

}

extern "C" {

void** __cudaRegisterFatBinary(void*) {
  static void* binary;
  return &binary;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_memory, cudaStream_t stream) {
  pending = {grid, block, shared_memory, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_memory, cudaStream_t* stream) {
  *grid = pending.gridDim;
  *block = pending.blockDim;
  *shared_memory = pending.dynamicSmemBytes;
  *stream = pending.stream;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void*, dim3 grid, dim3 block, void**, size_t shared_memory, cudaStream_t stream) {
  return launch(stream, grid, block, shared_memory);
}

cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t shared_memory, cudaStream_t stream) {
  return launch(stream, grid, block, shared_memory);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  return launch(config->stream, config->gridDim, config->blockDim, config->dynamicSmemBytes);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  attributes->maxDynamicSharedSizeBytes = largest_shared_memory;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion =
      10 * attribute(cudaDevAttrComputeCapabilityMajor) + attribute(cudaDevAttrComputeCapabilityMinor);
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  *blocks = 2;
  return cudaSuccess;
}
}
