#include "cpu/vector_kernels.h"

#include <ATen/Version.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#ifdef __x86_64__
#include <immintrin.h>
#endif

// The functions between BEGIN and END may use those instructions.
#define TENSORARRAY_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define TENSORARRAY_BEGIN_TARGET(features) \
  TENSORARRAY_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TENSORARRAY_END_TARGET() TENSORARRAY_PRAGMA(clang attribute pop)
#else
#define TENSORARRAY_BEGIN_TARGET(features) \
  TENSORARRAY_PRAGMA(GCC push_options) TENSORARRAY_PRAGMA(GCC target(features))
#define TENSORARRAY_END_TARGET() TENSORARRAY_PRAGMA(GCC pop_options)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own intrinsics.
#endif

// The same source is compiled once for each instruction set, in a namespace of its own.

namespace tensorarray::cpu::baseline {
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#include "cpu/vector.inc.h"

inline Vector sqrt(Vector x) {
  for (int lane = 0; lane < kLanes; ++lane) {
    x[lane] = __builtin_sqrtf(x[lane]);
  }
  return x;
}

inline Vector at_most(Vector x, float limit) {
  return splat(limit) < x ? splat(limit) : x;
}

inline Vector at_least(Vector x, float limit) {
  return splat(limit) > x ? splat(limit) : x;
}

inline Vector load(const bool* from) {
  return load_part(from, 1, kLanes);
}

inline void store(bool* to, Vector x) {
  store_part(to, x, kLanes);
}

#include "cpu/kernel_table.inc.h"
}  // namespace tensorarray::cpu::baseline

#ifdef __x86_64__
TENSORARRAY_BEGIN_TARGET("avx2,fma")
namespace tensorarray::cpu::avx2 {
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#include "cpu/vector.inc.h"

inline Vector sqrt(Vector x) {
  return _mm256_sqrt_ps(x);
}

inline Vector at_most(Vector x, float limit) {
  return _mm256_min_ps(splat(limit), x);
}

inline Vector at_least(Vector x, float limit) {
  return _mm256_max_ps(splat(limit), x);
}

inline Vector load(const bool* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

inline void store(bool* to, Vector x) {
  const __m256i words = _mm256_cvttps_epi32(x);
  const __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
  _mm_storeu_si64(to, _mm_packs_epi16(halves, halves));
}

inline Vector load_part(const float* from, int64_t stride, int64_t count) {
  return stride == 1 ? _mm256_maskload_ps(from, __m256i(first_lanes(count)))
                     : load_part<float>(from, stride, count);
}

#include "cpu/kernel_table.inc.h"
}  // namespace tensorarray::cpu::avx2
TENSORARRAY_END_TARGET()

TENSORARRAY_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,fma")
namespace tensorarray::cpu::avx512 {
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#include "cpu/vector.inc.h"

inline Vector sqrt(Vector x) {
  return _mm512_sqrt_ps(x);
}

inline Vector at_most(Vector x, float limit) {
  return _mm512_min_ps(splat(limit), x);
}

inline Vector at_least(Vector x, float limit) {
  return _mm512_max_ps(splat(limit), x);
}

inline __mmask16 mask_of(int64_t count) {
  return (1 << count) - 1;
}

inline Vector load_part(const float* from, int64_t stride, int64_t count) {
  return stride == 1   ? _mm512_maskz_loadu_ps(mask_of(count), from)
         : stride == 0 ? splat(*from)
                       : load_part<float>(from, stride, count);
}

inline void store_part(float* to, Vector x, int64_t count) {
  _mm512_mask_storeu_ps(to, mask_of(count), x);
}

inline Vector load_part(const bool* from, int64_t stride, int64_t count) {
  return stride == 0
             ? splat(*from)
             : _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(mask_of(count), from)));
}

inline void store_part(bool* to, Vector x, int64_t count) {
  _mm512_mask_cvtepi32_storeu_epi8(to, mask_of(count), _mm512_cvttps_epi32(x));
}

inline Vector load(const bool* from) {
  return load_part(from, 1, kLanes);
}

inline void store(bool* to, Vector x) {
  store_part(to, x, kLanes);
}

#include "cpu/kernel_table.inc.h"
}  // namespace tensorarray::cpu::avx512
TENSORARRAY_END_TARGET()
#endif

namespace tensorarray::cpu {
namespace {

struct InstructionSet {
  std::string_view name;
  decltype(baseline::kKernels)& kernels;
  int64_t panel_width;
};

InstructionSet chosen_by_aten() {
#ifdef __x86_64__
  if (const std::string capability = at::get_cpu_capability(); capability == "AVX2") {
    return {"AVX2", avx2::kKernels, avx2::kFastestColumns};
  } else if (capability == "AVX512") {
    return {"AVX512", avx512::kKernels, avx512::kFastestColumns};
  }
#endif
  return {"baseline", baseline::kKernels, 0};
}

}  // namespace

Kernel find_kernel(std::string_view name) {
  for (const auto& [known, kernel] : chosen_by_aten().kernels) {
    if (known == name) {
      return kernel;
    }
  }
  return nullptr;
}

std::string_view instruction_set() {
  return chosen_by_aten().name;
}

int64_t panel_width() {
  return chosen_by_aten().panel_width;
}

}  // namespace tensorarray::cpu
