#pragma once

#include "structs.h"

// Whether a GEMM has so few rows that it is faster as a GEMV. With a symbolic batch, only the call can tell.
bool suits_gemv(const Gemm& job);

// One thread's share of what the `gemv` template computes.
void run_gemv(Gemm& job, i64 thread, i64 count);
