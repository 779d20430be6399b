#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace tensorarray {

// For a new CPU tensor that is about to be filled. Faulting it in 4 KiB at a time can take longer
// than computing its contents. NumPy gives the same advice from the same size on.
inline void prefer_huge_pages(const at::Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 4096;
  if (tensor.is_cpu() && tensor.nbytes() >= (4 << 20)) {
    const auto start = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    madvise(reinterpret_cast<void*>(start - start % kPage), tensor.nbytes(), MADV_HUGEPAGE);
  }
#endif
}

}  // namespace tensorarray
