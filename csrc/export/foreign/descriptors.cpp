// The descriptors of another architecture's micro-kernels, which Python needs in order to plan for it.
//
// It is compiled for this machine, with MICROKERNELS naming that table. None of the kernels' code is generated.
#include <array>

#include "../../templates/job.h"
#include "../../templates/microkernels/table.h"

constexpr auto kDescriptors = [] {
  std::array<MicrokernelDescriptor, std::size(kMicrokernels)> descriptors{};
  for (unsigned row = 0; row < descriptors.size(); ++row) descriptors[row] = kMicrokernels[row].descriptor;
  return descriptors;
}();

// As in table.cpp.
EXPORTED const MicrokernelDescriptor* microkernel_descriptor(i64 row) {
  return row < i64(kDescriptors.size()) ? &kDescriptors[row] : nullptr;
}
