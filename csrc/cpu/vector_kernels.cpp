#include "cpu/vector_kernels.h"

#include <ATen/Version.h>

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__x86_64__) && !defined(__clang__)
#define TENSORARRAY_AVX2
#include <immintrin.h>
#endif

// The same source is compiled once for each instruction set, in a namespace of its own.

namespace tensorarray::cpu::baseline {
constexpr int kLanes = 4;
#include "cpu/vector.inc.h"

inline Vector sqrt(Vector x) {
  for (int lane = 0; lane < kLanes; ++lane) {
    x[lane] = __builtin_sqrtf(x[lane]);
  }
  return x;
}

#include "cpu/kernel_table.inc.h"
}  // namespace tensorarray::cpu::baseline

#ifdef TENSORARRAY_AVX2
#pragma GCC push_options
#pragma GCC target("avx2,fma")
namespace tensorarray::cpu::avx2 {
constexpr int kLanes = 8;
#include "cpu/vector.inc.h"

inline Vector sqrt(Vector x) {
  return _mm256_sqrt_ps(x);
}

#include "cpu/kernel_table.inc.h"
}  // namespace tensorarray::cpu::avx2
#pragma GCC pop_options
#endif

namespace tensorarray::cpu {

Kernel find_kernel(std::string_view name) {
  const auto* table = &baseline::kKernels;
#ifdef TENSORARRAY_AVX2
  if (const std::string capability = at::get_cpu_capability();
      capability == "AVX2" || capability == "AVX512") {
    table = &avx2::kKernels;
  }
#endif
  for (const auto& [known, kernel] : *table) {
    if (known == name) {
      return kernel;
    }
  }
  return nullptr;
}

}  // namespace tensorarray::cpu
