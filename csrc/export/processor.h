// What the processor can do, by the names in `pycompile.runtime.cpu.isa`.
#pragma once

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

namespace pycompile::exported {

#if defined(__x86_64__)

inline bool has_feature(std::string_view name) {
  unsigned eax = 0, ebx, ecx, edx;
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);  // for the features that older compilers have no name for
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return (name == "avx2" && avx2) || (name == "avx512" && avx512) || (name == "avx_vnni" && (eax >> 4 & 1)) ||
         (name == "avx512_vnni" && __builtin_cpu_supports("avx512vnni")) || (name == "avx512_bf16" && (eax >> 5 & 1));
}

#else

inline bool has_feature(std::string_view name) {
  const unsigned long first = getauxval(AT_HWCAP), second = getauxval(AT_HWCAP2);  // the bits are Linux's ABI
  return name == "aarch64" || (name == "dot" && (first >> 20 & 1)) || (name == "i8mm" && (second >> 13 & 1)) ||
         (name == "bf16" && (second >> 14 & 1));
}

#endif

}  // namespace pycompile::exported
