// The table of micro-kernels for the instruction set that is being built: `kMicrokernels`.
#pragma once

#if defined(MICROKERNELS)  // the path of another instruction set's file, as the tests give
#include MICROKERNELS
#elif VECTOR_BYTES == 64
#include "avx512.h"
#elif VECTOR_BYTES == 32
#include "avx2.h"
#elif defined(__aarch64__)
#include "neon.h"
#else
#include "portable.h"
#endif

// Attention and Winograd lay out their blocks for this row's tile.
inline constexpr const Microkernel& kFloat32Microkernel = kMicrokernels[kFloat32Row];
constexpr int kMr = kFloat32Microkernel.descriptor.mr;
constexpr int kNr = kFloat32Microkernel.descriptor.nr;
