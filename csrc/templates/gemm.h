#pragma once

#include "output.h"

// a [m x k] times b [k x n], for each of `batches`.
struct Gemm : Job {
  i64 m, n, k, batches;
  i64 split_k;     // k is cut into so many, each with a result of its own
  i64 transposed;  // whether the output is the transpose of this product
  i64 bf16_dot;    // whether each element is two bfloat16 numbers
  i64 packed;      // whether `b` already lies in panels: [n / kNr][k][kNr]
  Operand a, b;
  Output output;
};

// One thread's share of the GEMM that the `gemm` template computes.
void run_gemm(Gemm& job, i64 thread, i64 count);
