#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace tensorarray {

// For a new tensor that is about to be filled. On the CPU, faulting it in 4 KiB at a time can take
// longer than computing its contents. A large one gets huge pages, from the same size on as in
// NumPy, and a smaller one gets all its pages in one call. Both are only advice.
inline void prepare_to_fill(const at::Tensor& tensor) {
#ifdef __linux__
  constexpr uintptr_t kPage = 4096;
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.
  if (tensor.is_cpu() && tensor.nbytes() >= (1 << 20)) {
    const auto page_at = [&](size_t offset) {
      const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) + offset;
      return reinterpret_cast<void*>(address - address % kPage);
    };
    unsigned char residency = 0;  // Memory that is reused has its pages, and walking them is slow.
    mincore(page_at(tensor.nbytes() - 2 * kPage), kPage, &residency);
    if (residency % 2 == 0) {
      madvise(page_at(0), tensor.nbytes(),
              tensor.nbytes() >= (4 << 20) ? MADV_HUGEPAGE : kPopulateWrite);
    }
  }
#endif
}

}  // namespace tensorarray
