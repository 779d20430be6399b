#pragma once

// Which generator a loop draws from. Backward may have to draw the numbers of forward again, and
// rewinding torch's default generator for that would make other threads repeat their numbers.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <utility>
#include <vector>

namespace tensorarray::loop {

using GeneratorStates = std::vector<std::pair<c10::Device, at::Tensor>>;

// While this lives, the loops of this thread draw from generators of their own, in those states.
class OwnGenerators {
 public:
  explicit OwnGenerators(const GeneratorStates& states);
  OwnGenerators(const OwnGenerators&) = delete;
  ~OwnGenerators();

 private:
  size_t outer_count_;
};

bool has_own_generators();
std::optional<at::Generator> own_generator(c10::Device device);

// For an operator that takes no generator: the default ones stand in for our own during `call`.
void lend_default_generators(c10::function_ref<void()> call);

// Moves the default generator from `before` to `after`, unless another thread has drawn meanwhile.
bool advance_default_generator(c10::Device device, const at::Tensor& before,
                               const at::Tensor& after);

}  // namespace tensorarray::loop
