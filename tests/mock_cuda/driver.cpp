// The driver, through which compiled kernels are loaded and launched. The errors that the mock raises have the same
// numbers here as in the runtime.
#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "gpu.h"

struct CUctx_st {
  int device;
};

struct CUmod_st {
  int device;
  std::string image;
};

struct CUfunc_st {
  CUmodule module;
  unsigned shared_memory_limit;
};

using namespace mock;

namespace {

CUctx_st primary_contexts[device_count] = {{0}, {1}};
thread_local std::vector<CUcontext> covered_contexts;

// An image comes without its length. It is a cubin, which ends with one of its two tables, or else PTX.
size_t length_of(const char* image) {
  if (std::strncmp(image, ELFMAG, SELFMAG)) return std::strlen(image);
  Elf64_Ehdr header;
  std::memcpy(&header, image, sizeof header);
  return std::max(header.e_shoff + header.e_shnum * header.e_shentsize,
                  header.e_phoff + header.e_phnum * header.e_phentsize);
}

}  // namespace

extern "C" {

// For tests: if set, it is told of each kernel that the driver launches.
void (*mock_on_launch)(const char* image, size_t length, size_t blocks, void** arguments);

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** text) { return cuGetErrorString(error, text); }

CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = attribute(cudaDeviceAttr(which));
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = &primary_contexts[device];
  is_active[device] = true;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = is_active[device];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = has_context ? &primary_contexts[current_device] : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  activate(context ? context->device : 0);
  has_context = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  cuCtxGetCurrent(&covered_contexts.emplace_back());
  return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  if (covered_contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (context) cuCtxGetCurrent(context);
  cuCtxSetCurrent(covered_contexts.back());
  covered_contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return has_context ? CUresult(cudaGetDevice(device)) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetLimit(size_t* value, CUlimit) {
  *value = 1 << 20;
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return CUresult(cudaStreamIsCapturing(stream, reinterpret_cast<cudaStreamCaptureStatus*>(status)));
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  auto bytes = static_cast<const char*>(image);
  *module = new CUmod_st{current_device, {bytes, length_of(bytes)}};
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
  return cuModuleLoadData(module, std::string(std::istreambuf_iterator<char>(file), {}).c_str());
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (module->image.find(name) == std::string::npos) return CUDA_ERROR_NOT_FOUND;
  *function = new CUfunc_st{module, unsigned(attribute(cudaDevAttrMaxSharedMemoryPerBlock))};
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = attribute(cudaDevAttrMaxThreadsPerBlock);
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which > CU_FUNC_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE) return CUDA_ERROR_INVALID_VALUE;  // after Hopper
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  if (value > largest_shared_memory) return CUDA_ERROR_INVALID_VALUE;
  function->shared_memory_limit = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_memory, CUstream stream, void** arguments,
                        void**) {
  const CUmod_st& module = *function->module;
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  if (module.device != current_device) return CUDA_ERROR_INVALID_HANDLE;
  if (shared_memory > function->shared_memory_limit) return CUDA_ERROR_INVALID_VALUE;
  if (mock_on_launch)
    mock_on_launch(module.image.data(), module.image.size(), size_t(grid_x) * grid_y * grid_z, arguments);
  return CUresult(launch(stream, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_memory));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments, void** extra) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, arguments,
                        extra);
}
}
