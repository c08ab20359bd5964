#pragma once

#include "vectors.h"

// A product's operands by their roles. The result has a row for each row of the activations, which are few. The GEMM
// may have been given the transpose of that.
struct GemvOperands {
  static constexpr i64 kMaxTaskColumns = 4096;
  static constexpr i64 kAccStride = kMaxTaskColumns + kLine;

  explicit GemvOperands(const Product& job)
      : activations(job.transposed ? job.b : job.a),
        weights(job.transposed ? job.a : job.b),
        rows(job.transposed ? job.n : job.m),
        columns(job.transposed ? job.m : job.n) {}

  // How many tasks the columns of one batch are cut into, at multiples of `unit`, for `count` threads.
  i64 blocks(const Product& job, i64 unit, i64 count) const {
    const i64 least = ceildiv(ceildiv(columns, unit), kMaxTaskColumns / unit);
    // Rows of weights are cut no shorter than they must be, and otherwise tasks are small enough to even out.
    const i64 wanted = weights.k_in_rows ? 1 : min(columns * job.k / (count << 17), 16);
    return ceildiv(round_up(max(least * job.batches, wanted * count), count), max(job.batches, 1));
  }

  const Operand &activations, &weights;
  const i64 rows, columns;
};

// Whether a GEMM has so few rows that it is faster as a GEMV. With a symbolic batch, only the call can tell.
bool suits_gemv(const Gemm& job);

// One thread's share of what the `gemv` template computes.
void run_gemv(Gemm& job, i64 thread, i64 count);
