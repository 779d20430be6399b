#include "loop/generators.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cstring>

namespace tensorarray::loop {
namespace {

thread_local std::vector<at::Generator> own_generators;  // The innermost come last.

at::Generator default_generator(c10::Device device) {
  return at::globalContext().defaultGenerator(device);
}

at::Tensor state_of(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

void set_state_of(at::Generator generator, const at::Tensor& state) {
  // A generator ignores an offset.
  const at::Tensor whole = state.storage_offset() == 0 ? state : state.clone();
  const std::lock_guard lock(generator.mutex());
  generator.set_state(whole);
}

at::Tensor random_state(c10::Device device) {
  return state_of(own_generator(device).value_or(default_generator(device)));
}

void set_random_state(const at::Tensor& state, c10::Device device) {
  set_state_of(own_generator(device).value_or(default_generator(device)), state);
}

at::Generator clone_of(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  return generator.clone();
}

void swap_states(const at::Generator& first, const at::Generator& second) {
  const at::Tensor state = state_of(first);
  set_state_of(first, state_of(second));
  set_state_of(second, state);
}

}  // namespace

OwnGenerators::OwnGenerators(const GeneratorStates& states) : outer_count_(own_generators.size()) {
  std::vector<at::Generator> generators;
  for (const auto& [device, state] : states) {
    generators.push_back(clone_of(default_generator(device)));
    set_state_of(generators.back(), state);
  }
  own_generators.insert(own_generators.end(), generators.begin(), generators.end());
}

OwnGenerators::~OwnGenerators() {
  own_generators.resize(outer_count_);
}

bool has_own_generators() {
  return !own_generators.empty();
}

std::optional<at::Generator> own_generator(c10::Device device) {
  const auto found =
      std::find_if(own_generators.rbegin(), own_generators.rend(),
                   [&](const at::Generator& generator) { return generator.device() == device; });
  return found == own_generators.rend() ? std::nullopt : std::optional(*found);
}

void lend_default_generators(c10::function_ref<void()> call) {
  std::vector<at::Generator> innermost;
  for (const at::Generator& generator : own_generators) {
    if (generator == *own_generator(generator.device())) {
      innermost.push_back(generator);
    }
  }
  const auto swap_all = [&] {
    for (const at::Generator& generator : innermost) {
      swap_states(generator, default_generator(generator.device()));
    }
  };
  swap_all();
  // A loop within the call has to draw from the default ones too.
  std::vector<at::Generator> all = std::exchange(own_generators, {});
  const auto swap_back = c10::make_scope_exit([&] {
    own_generators = std::move(all);
    swap_all();
  });
  call();
}

bool advance_default_generator(c10::Device device, const at::Tensor& before,
                               const at::Tensor& after) {
  at::Generator generator = default_generator(device);
  const std::lock_guard lock(generator.mutex());
  const at::Tensor now = generator.get_state();
  if (std::memcmp(now.const_data_ptr(), before.const_data_ptr(), now.nbytes()) != 0) {
    return false;
  }
  generator.set_state(after);
  return true;
}

TORCH_LIBRARY_FRAGMENT(_tensorarray_internal, library) {
  library.def("random_state(Device device) -> Tensor", &random_state);
  library.def("set_random_state(Tensor state, Device device) -> ()", &set_random_state);
}

}  // namespace tensorarray::loop
