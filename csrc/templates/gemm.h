#pragma once

#include "structs.h"

// One thread's share of what the `gemm` template computes.
void run_gemm(Gemm& job, i64 thread, i64 count);
