// Checks the table of micro-kernels, and exports it to Python.
#include "table.h"

#include "../small_gemm.h"
#include "integer_tile.h"

namespace {

constexpr i64 kRows = sizeof kMicrokernels / sizeof(Microkernel);

template <class Predicate>
constexpr bool in_every_row(Predicate predicate) {
  for (const Microkernel& microkernel : kMicrokernels)
    if (!predicate(microkernel.descriptor)) return false;
  return true;
}

static_assert(kFloat32Microkernel.descriptor.a_type == kFloat32 && kFloat32Microkernel.descriptor.b_type == kFloat32 &&
                  !*kFloat32Microkernel.descriptor.cpu_feature,
              "the first row is float32, and runs wherever the library does");
static_assert(in_every_row([](auto row) { return row.nr % kLanes == 0; }), "a panel is whole vectors wide");
static_assert(in_every_row([](auto row) { return is_integer(row.a_type) || row.kr * kElementBits[row.a_type] == 32; }),
              "kr floats fill a word, and integers are widened until they do");
static_assert(in_every_row([](auto row) { return kElementBits[row.accumulator_type] == 32; }),
              "an accumulator fills a word");

}  // namespace

// Null past the last row.
EXPORTED const MicrokernelDescriptor* microkernel_descriptor(i64 row) {
  return row < kRows ? &kMicrokernels[row].descriptor : nullptr;
}

SmallGemm small_gemm_of(i64 row) { return row == kFloat32Row ? small_gemm : kMicrokernels[row].small_gemm; }
