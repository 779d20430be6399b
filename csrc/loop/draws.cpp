// Draws the random numbers of many steps in one call, on the CPU.
//
// They are drawn step by step, so they do not depend on how a loop is cut into chunks. A derivative
// that runs the loop again relies on that.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/DistributionsHelper.h>
#include <torch/library.h>

#include <mutex>

#include "loop/generators.h"

namespace tensorarray::loop {
namespace {

enum class Distribution { Normal, Uniform, Bernoulli, Exponential };

struct Draw {
  Distribution distribution;
  double first, second;  // Its parameters.
  at::Tensor rows;
  at::Tensor row;  // It slides along them.

  // A few numbers take less time than a call of ATen. From 16 on, that has vectors for them.
  bool is_short() const {
    const bool is_plain = distribution == Distribution::Normal
                              ? second >= 0
                              : distribution == Distribution::Uniform && first == 0 && second == 1;
    const at::ScalarType dtype = row.scalar_type();
    return is_plain && row.numel() < 16 && (dtype == at::kFloat || dtype == at::kDouble);
  }

  template <typename T>
  void fill_short(int64_t step, at::CPUGeneratorImpl* generator) const {
    T* numbers = rows.mutable_data_ptr<T>() + step * rows.stride(0);
    for (int64_t n = 0; n < row.numel(); ++n) {
      numbers[n] = distribution == Distribution::Normal
                       ? static_cast<T>(at::normal_distribution<double>(first, second)(generator))
                       : static_cast<T>(at::uniform_real_distribution<T>(0, 1)(generator));
    }
  }

  void fill(int64_t step, at::Generator& generator) const {
    if (is_short()) {
      const std::lock_guard lock(generator.mutex());
      auto* source = generator.get<at::CPUGeneratorImpl>();
      return row.scalar_type() == at::kFloat ? fill_short<float>(step, source)
                                             : fill_short<double>(step, source);
    }
    row.unsafeGetTensorImpl()->set_storage_offset(rows.storage_offset() + step * rows.stride(0));
    switch (distribution) {
      case Distribution::Normal:
        row.normal_(first, second, generator);
        break;
      case Distribution::Uniform:
        row.uniform_(first, second, generator);
        break;
      case Distribution::Bernoulli:
        row.bernoulli_(first, generator);
        break;
      case Distribution::Exponential:
        row.exponential_(first, generator);
    }
  }
};

// Each tensor has a contiguous row for each step, and two of the parameters.
void draw(at::TensorList tensors, at::IntArrayRef distributions, at::ArrayRef<double> parameters,
          bool descends) {
  at::Generator generator = own_generator(at::kCPU).value_or(at::detail::getDefaultCPUGenerator());
  c10::SmallVector<Draw, 4> draws;
  for (size_t k = 0; k < tensors.size(); ++k) {
    draws.push_back({static_cast<Distribution>(distributions[k]), parameters[2 * k],
                     parameters[2 * k + 1], tensors[k], tensors[k].select(0, 0)});
  }
  const int64_t steps = tensors[0].size(0);
  for (int64_t done = 0; done < steps; ++done) {
    for (const Draw& one : draws) {
      one.fill(descends ? steps - 1 - done : done, generator);
    }
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_tensorarray_internal, library) {
  library.def(
      "draw(Tensor(a!)[] tensors, int[] distributions, float[] parameters, bool descends) -> ()",
      &draw);
}

}  // namespace tensorarray::loop
