#include "loop/chunks.h"

#include <algorithm>

namespace tensorarray::loop {
namespace {

// A transposed input or an expanded gradient is laid out a chunk at a time.
Window window_at(const at::Tensor& buffer, int64_t start, int64_t count) {
  if (buffer.is_contiguous() && !buffer.is_conj() && !buffer.is_neg()) {
    return {buffer, start};
  }
  // One more row, in case it is a carry.
  return {buffer.slice(0, start, start + count + 1).clone(c10::MemoryFormat::Contiguous), 0};
}

at::Tensor row_at(const Window& window, int64_t row) {
  return window.buffer.select(0, window.first_step + row);
}

}  // namespace

std::pair<std::vector<at::Tensor>, int64_t> run_in_chunks(
    const Program& program, const Chunks& chunks, const std::vector<at::Tensor>& buffers,
    std::vector<at::Tensor> carries, int64_t steps, c10::function_ref<void()> between_chunks) {
  std::vector<Window> windows = windows_of(buffers);
  int64_t taken = 0;
  for (bool has_ended = false; !has_ended && taken < steps;) {
    if (taken > 0) {
      between_chunks();
    }
    int64_t count = std::min(chunks.steps, steps - taken);
    const int64_t start = program.descends ? steps - taken - count : taken;
    for (const size_t buffer : chunks.whole_loop) {
      windows.at(buffer) = window_at(buffers.at(buffer), start, count);
    }
    for (size_t k = 0; k < carries.size(); ++k) {
      row_at(windows.at(chunks.carries.at(k)), program.descends ? count : 0).copy_(carries[k]);
    }
    if (const std::optional<int64_t> last_count = program.run(windows, count)) {
      count = *last_count;
      has_ended = true;
    }
    for (size_t k = 0; k < carries.size(); ++k) {
      carries[k] = row_at(windows[chunks.carries[k]], program.descends ? 0 : count);
    }
    taken += count;
  }
  for (at::Tensor& carry : carries) {
    carry = carry.clone(c10::MemoryFormat::Contiguous);
  }
  return {std::move(carries), taken};
}

}  // namespace tensorarray::loop
