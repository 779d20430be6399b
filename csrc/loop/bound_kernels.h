#pragma once

// Calls of the CPU's kernels at the addresses of one run, and how they spread over threads.

#include <ATen/Parallel.h>

#include <algorithm>

#include "kernels/threads.h"
#include "loop/place.h"

namespace tensorarray::loop {

struct BoundKernel {
  cpu::Kernel kernel;
  cpu::KernelArguments arguments{};
  bool is_stack = false;
  int64_t rows = 0;
  int64_t work_per_row = 0;  // In elements of an elementwise kernel.
  int64_t step_bytes[cpu::kMaxOperands] = {};
  int64_t row_bytes[cpu::kMaxOperands] = {};

  BoundKernel(const KernelCall& call, const Run& run, cpu::Prefetcher* prefetcher)
      : kernel(call.kernel) {
    for (size_t k = 0; k < call.operands.size(); ++k) {
      const Operand& operand = call.operands[k];
      const Place place(operand, run);
      const int64_t item = place.buffer.element_size();
      const size_t last = operand.sizes.size() - 1;
      arguments.operands[k] = {place.address(), operand.strides[last - 1], operand.strides[last]};
      step_bytes[k] = operand.step_stride * item;
      row_bytes[k] = call.is_matmul && k == 2 ? 0 : operand.strides[0] * item;
      if (prefetcher && operand.step_stride > 0) {
        prefetcher->add(place.address() - operand.offset % operand.step_stride * item,
                        step_bytes[k]);
      }
      if (k == 0) {
        rows = place.sizes[0];
        arguments.columns = place.sizes[last];
      } else if (k == 1) {
        is_stack = last == 2;
        arguments.rows = is_stack ? place.sizes[1] : 1;
        arguments.inner = place.sizes[last];
      }
    }
    constexpr int64_t kMultiplyAddsPerElement = 6;
    const int64_t inner = arguments.rows * arguments.inner;
    work_per_row = call.is_matmul ? arguments.columns * inner / kMultiplyAddsPerElement : inner;
  }

  cpu::KernelArguments at(int64_t step, int64_t row, cpu::Prefetcher* prefetcher) const {
    cpu::KernelArguments moved = arguments;
    moved.prefetcher = prefetcher;
    for (int k = 0; k < cpu::kMaxOperands; ++k) {
      moved.operands[k].data += step * step_bytes[k] + row * row_bytes[k];
    }
    return moved;
  }
};

// Independent parts of equal work, which go to torch's threads if that pays for waking them.
class Parts {
 public:
  Parts() = default;
  Parts(int64_t count, int64_t work_of_each, cpu::Prefetcher* prefetcher)
      : count_(count), prefetcher_(prefetcher) {
    constexpr int64_t kElementsPerThread = 32768;
    if (at::get_num_threads() > 1) {
      per_thread_ = at::divup(kElementsPerThread, work_of_each + 1);
    }
  }

  // Calls `work(first, last, prefetcher)`. Threads get no prefetcher.
  template <typename Work>
  void run(Work work) const {
    if (count_ / 2 < per_thread_) {
      return work(0, count_, prefetcher_);
    }
    parallel_for(0, count_, per_thread_,
                 [&](int64_t first, int64_t last) { work(first, last, nullptr); });
  }

 private:
  int64_t count_ = 0;
  int64_t per_thread_ = INT64_MAX;
  cpu::Prefetcher* prefetcher_ = nullptr;
};

class BoundKernels {
 public:
  BoundKernels(const FusedKernels& fused, const Run& run, cpu::Prefetcher* prefetcher)
      : tile_rows_(fused.tile_rows) {
    int64_t work_per_row = 0;
    for (const KernelCall& call : fused.calls) {
      work_per_row += calls_.emplace_back(call, run, prefetcher).work_per_row;
    }
    rows_ = Parts(calls_.at(0).rows, work_per_row, prefetcher);
  }

  void operator()(int64_t step) const {
    rows_.run([&](int64_t first, int64_t last, cpu::Prefetcher* prefetcher) {
      for (int64_t row = first; row < last; row += tile_rows_) {
        run_tile(step, row, std::min(tile_rows_, last - row), prefetcher);
      }
    });
  }

 private:
  static constexpr int64_t kPrefetchesPerCall = 2;

  void run_tile(int64_t step, int64_t row, int64_t count, cpu::Prefetcher* prefetcher) const {
    for (const BoundKernel& call : calls_) {
      if (prefetcher) {
        prefetcher->fetch(kPrefetchesPerCall);
      }
      for (int64_t matrix = 0; matrix < (call.is_stack ? count : 1); ++matrix) {
        cpu::KernelArguments arguments = call.at(step, row + matrix, prefetcher);
        arguments.rows = call.is_stack ? arguments.rows : count;
        call.kernel(arguments);
      }
    }
  }

  std::vector<BoundKernel> calls_;
  int64_t tile_rows_;
  Parts rows_;
};

// A part is one panel for a band of rows, so that few rows and few columns both keep threads busy.
class BoundPanels {
 public:
  BoundPanels(const PanelMatmul& matmul, const Run& run, cpu::Prefetcher* prefetcher)
      : call_(matmul.call, run, prefetcher),
        panels_(matmul.call.operands.at(2).sizes.at(0)),
        width_(matmul.call.operands[2].sizes.at(2)) {
    const int64_t bands =
        std::max(at::divup(call_.rows, kTallestBand), at::divup(at::get_num_threads(), panels_));
    band_rows_ = at::divup(call_.rows, bands);
    parts_ = Parts(at::divup(call_.rows, band_rows_) * panels_,
                   band_rows_ * call_.work_per_row / panels_, prefetcher);
  }

  void operator()(int64_t step) const {
    parts_.run([&](int64_t first, int64_t last, cpu::Prefetcher* prefetcher) {
      for (int64_t part = first; part < last; ++part) {
        const int64_t row = part / panels_ * band_rows_;
        const int64_t column = part % panels_ * width_;
        cpu::KernelArguments arguments = call_.at(step, row, prefetcher);
        arguments.rows = std::min(band_rows_, call_.rows - row);
        arguments.columns = std::min(width_, arguments.columns - column);
        auto& [result, a, b, addend] = arguments.operands;
        result = result.shifted(0, column);
        b = b.shifted(part % panels_ * arguments.inner, 0);
        addend = addend.shifted(0, column);
        call_.kernel(arguments);
      }
    });
  }

 private:
  static constexpr int64_t kTallestBand = 96;  // It stays in the cache while the panels pass.

  BoundKernel call_;
  int64_t panels_;
  int64_t width_;
  int64_t band_rows_;
  Parts parts_;
};

}  // namespace tensorarray::loop
