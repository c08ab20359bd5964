#pragma once

#include <cstdint>

namespace pycompile {

// A tensor's sizes and strides, in elements. It borrows both arrays.
struct Layout {
  int64_t rank;
  const int64_t* sizes;
  const int64_t* strides;
};

}  // namespace pycompile
