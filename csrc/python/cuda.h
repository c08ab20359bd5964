#pragma once

#include <span>

#include "../runtime/cuda.h"

namespace pycompile {

// Launches on torch's current stream of the function's device, which may be capturing.
void launch_on_current_stream(const CudaFunction& function, int64_t programs, std::span<const int64_t> arguments);

}  // namespace pycompile
