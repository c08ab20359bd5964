// cuBLAS: what torch must be told before it starts a product. The types are spelled here, as its headers need the
// whole toolkit.
#include <cuda.h>

#include <cstring>

constexpr size_t heuristic_result_bytes = 96;

extern "C" {

size_t cublasLtGetVersion() { return 10 * CUDA_VERSION; }

int cublasCreate_v2(void** handle) {
  *handle = new char;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* operation, void* a, void* b, void* c, void* d, void* preference,
                                   int wanted, void* results, int* count) {
  std::memset(results, 0, heuristic_result_bytes);
  *count = 1;
  return 0;
}
}
