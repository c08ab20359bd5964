/* The C interface of a model that pycompile has exported. manifest.json lists its inputs and outputs. */
#ifndef PYCOMPILE_MODEL_H
#define PYCOMPILE_MODEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PYCOMPILE_MAX_RANK 16

enum {
  PYCOMPILE_FLOAT32 = 1,
  PYCOMPILE_FLOAT64 = 2,
  PYCOMPILE_FLOAT16 = 3,
  PYCOMPILE_BFLOAT16 = 4,
  PYCOMPILE_INT8 = 5,
  PYCOMPILE_INT16 = 6,
  PYCOMPILE_INT32 = 7,
  PYCOMPILE_INT64 = 8,
  PYCOMPILE_UINT8 = 9,
  PYCOMPILE_BOOL = 10 /* one byte each */
};

/* A tensor whose elements are contiguous, in row-major order. */
typedef struct pycompile_tensor {
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t sizes[PYCOMPILE_MAX_RANK];
} pycompile_tensor;

typedef struct pycompile_model pycompile_model;

/* Opens the folder that this library was exported to, or a copy of it. Gives NULL on failure.
   A run uses so many threads, the caller's included. 0 means one for each processor that the process may use. */
pycompile_model* pycompile_create(const char* folder, int threads);

/* Gives 0 on success, and the caller then owns each output's data, to be released with free().
   Inputs are only read. Any number of threads may run one model at once. */
int pycompile_run(pycompile_model* model, const pycompile_tensor* inputs, int input_count, pycompile_tensor* outputs,
                  int output_count);

/* Why this thread's last failed call failed. The text is valid until its next failure. */
const char* pycompile_last_error(void);

/* No run may be in progress. NULL is ignored. */
void pycompile_destroy(pycompile_model* model);

#ifdef __cplusplus
}
#endif

#endif
