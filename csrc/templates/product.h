#pragma once

#include "output.h"

// left [rows x depth] times right [depth x columns], for each of `batches`.
struct Product : Job {
  i64 rows, columns, depth, batches;
  i64 parts;       // the depth is cut into so many, each with a result of its own
  i64 transposed;  // whether the output is the transpose of this product
  i64 pairs;       // whether each element is two bfloat16 numbers
  i64 packed;      // whether `right` already lies in panels: [columns / kPanel][depth][kPanel]
  Operand left, right;
  Output output;
};

// One thread's share of the GEMM that the `product` template computes.
void run_product(Product& product, i64 thread, i64 count);
