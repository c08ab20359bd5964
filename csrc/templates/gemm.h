#pragma once

#include "microkernels/microkernel.h"

// How the operands of integers are staged. The default is for floats.
struct StagedOperands {
  const Staging *a = nullptr, *b = nullptr;
  Grouping grouping;  // for an integer micro-kernel,
  i64 k = 0;          // and its length of k in words, headers included
};

// One thread's share of what the `gemm` template computes.
void run_gemm(Gemm& job, i64 thread, i64 count);
void run_gemm(Product& job, const Output& output, const StagedOperands& staged, i64 thread, i64 count);
