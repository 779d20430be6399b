#pragma once

#include <c10/util/FunctionRef.h>

#include "loop/program.h"

namespace tensorarray::loop {

// How a loop is cut into chunks of steps. A temporary needs room for only one chunk.
struct Chunks {
  int64_t steps;
  std::vector<size_t> whole_loop;  // The buffers that have a row for every step of the loop.
  std::vector<size_t> carries;     // They have one more row: step t goes between t and t + 1.
};

// Runs up to `steps` steps. Returns the last carries, and how many steps it took.
std::pair<std::vector<at::Tensor>, int64_t> run_in_chunks(
    const Program& program, const Chunks& chunks, const std::vector<at::Tensor>& buffers,
    std::vector<at::Tensor> carries, int64_t steps, c10::function_ref<void()> between_chunks);

}  // namespace tensorarray::loop
