// Checks the table of micro-kernels, and exports it to Python.
#include "table.h"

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
static_assert(in_every_row([](auto row) { return row.kr * kElementBytes[row.a_type] == sizeof(Word); }),
              "kr elements of A fill a word");
static_assert(in_every_row([](auto row) { return kElementBytes[row.accumulator_type] == sizeof(Word); }),
              "an accumulator fills a word");

}  // namespace

// Null past the last row.
EXPORTED const MicrokernelDescriptor* microkernel_descriptor(i64 row) {
  return row < kRows ? &kMicrokernels[row].descriptor : nullptr;
}
