#include "loop/program.h"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <dlfcn.h>
#include <torch/library.h>

#include <cfenv>

#include "kernels/threads.h"
#include "loop/generators.h"
#include "loop/transposition.h"

namespace tensorarray::loop {
namespace {

void run_body(const Body& body, Frame& frame) {
  for (const auto& instruction : body) {
    instruction->run(frame);
  }
}

Runtime new_runtime() {
  const auto fail = [](int64_t fault, const int64_t* values, int count) {
    throw FailedCheck{fault, {values, values + count}};
  };
  const auto poll = [](Runtime* self) { static_cast<Frame*>(self)->poll_if_due(); };
  const auto in_parallel = [](int64_t count, int64_t grain, Runtime::Part part,
                              const void* context) {
    // torch.set_flush_denormal reaches only the thread that calls it.
    std::fenv_t callers;
    std::fegetenv(&callers);
    parallel_for(0, count, grain, [=](int64_t begin, int64_t end) {
      std::fenv_t own;
      std::fegetenv(&own);
      std::fesetenv(&callers);
      part(context, begin, end);
      std::fesetenv(&own);
    });
  };
  return {fail, poll, in_parallel, at::get_num_threads()};
}

// Backward runs a while_loop again, which must draw the numbers of the first run.
void check_second_run(at::TensorList first, at::TensorList second) {
  for (size_t k = 0; k < first.size(); ++k) {
    TORCH_CHECK(first[k].allclose(second[k], 1e-3, 1e-5, /*equal_nan=*/true),
                "while_loop: backward ran the loop again and got another result, as when another "
                "thread draws random numbers at the same time; use compile=False");
  }
}

}  // namespace

KernelLibrary::KernelLibrary(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  TORCH_CHECK(handle, "a generated kernel could not be loaded: ", dlerror());
  handle_.reset(handle, dlclose);
}

HostKernel KernelLibrary::find(const std::string& name) const {
  void* function = dlsym(handle_.get(), name.c_str());
  TORCH_INTERNAL_ASSERT(function, name);
  return reinterpret_cast<HostKernel>(function);
}

void Kernel::run(Frame& frame) const {
  c10::SmallVector<int64_t, 64> words;
  for (const size_t buffer : buffers) {
    words.push_back(reinterpret_cast<int64_t>(frame.places[buffer].address));
  }
  for (const size_t symbol : symbols) {
    words.push_back(frame.symbols[symbol]);
  }
  if (const auto* on_host = std::get_if<HostFunction>(&code)) {
    on_host->function(words.data(), &frame);
  } else {
    c10::SmallVector<void*, 64> arguments;
    for (int64_t& word : words) {
      arguments.push_back(&word);
    }
    cuda::launch(std::get<cuda::LoadedKernel>(code), arguments.data());
  }
}

void Loop::run(Frame& frame) const {
  const int64_t end = frame.value_of(total), most = frame.value_of(stride);
  for (int64_t done = 0; done < end; done += most) {
    const int64_t taken = std::min(most, end - done);
    frame.symbols[first] = descends ? end - done - taken : done;
    if (count) {
      frame.symbols[*count] = taken;
    }
    run_body(body, frame);
    frame.poll_if_due();
  }
}

void While::run(Frame& frame) const {
  while (frame.read(goes_on)) {
    run_body(body, frame);
    frame.poll_if_due();
  }
}

void Branch::run(Frame& frame) const {
  const auto* size = std::get_if<Size>(&condition);
  const int64_t value = size ? frame.value_of(*size) : frame.read(std::get<View>(condition));
  run_body(value ? body : otherwise, frame);
}

void Let::run(Frame& frame) const {
  frame.symbols[symbol] = frame.read(source);
  for (const size_t buffer : allocations) {
    frame.allocate(buffer);
  }
  run_body(body, frame);
}

void Redraw::run(Frame& frame) const {
  const OwnGenerators as_in_forward({{device, frame.tensor_of(state)}});
  run_body(body, frame);
}

void Window::run(Frame& frame) const {
  const at::Tensor& whole = frame.places[source].tensor;
  const int64_t start = frame.value_of(first), rows = frame.value_of(count);
  if (is_dense(whole)) {
    return frame.bind(window, whole, start * c10::multiply_integers(whole.sizes().slice(1)));
  }
  // The first chunk is the longest. If all rows are one, as in the gradient of a sum, it serves
  // all.
  const bool is_first = !frame.places[window].tensor.defined();
  if (is_first) {
    frame.allocate(window);
  }
  if (is_first || whole.stride(0) != 0) {
    copy_rows(frame.places[window].tensor.narrow(0, 0, rows), whole.narrow(0, start, rows));
  }
}

void Program::run(const std::vector<at::Tensor>& given, std::vector<int64_t> symbols,
                  void (*on_poll)()) const {
  const auto callers_keys = c10::impl::tls_local_dispatch_key_set();
  // The program already holds its casts and its derivative.
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  failed_call().reset();
  symbols.resize(symbol_count);
  Frame frame{new_runtime(), buffers, {}, std::move(symbols), {}, on_poll, callers_keys};
  frame.places.resize(buffers.size());
  frame.calls.resize(call_count);
  for (size_t number = 0; number < buffers.size(); ++number) {
    const Buffer& buffer = buffers[number];
    if (buffer.constant) {
      cuda::keep_for_current_stream(*buffer.constant);
      frame.bind(number, *buffer.constant);
    } else if (buffer.origin == Buffer::Origin::Temporary) {
      frame.allocate(number);
    } else if (buffer.origin != Buffer::Origin::Later) {
      const at::Tensor& tensor = given.at(number);
      TORCH_CHECK(tensor.scalar_type() == buffer.dtype && tensor.device() == buffer.device &&
                      tensor.sizes().equals(values_of(buffer.sizes, frame.symbols)),
                  "TensorArray.scan: invalid argument: the loop was given a tensor of another type "
                  "than it was compiled for: ",
                  tensor.scalar_type(), tensor.sizes(), " on ", tensor.device());
      if (is_dense(tensor)) {
        frame.bind(number, tensor);
      } else if (buffer.origin == Buffer::Origin::GivenWithAnyStrides) {
        frame.places[number].tensor = tensor;
      } else {
        frame.allocate(number);
        frame.places[number].tensor.copy_(tensor);
      }
    }
  }
  run_body(body, frame);
}

TORCH_LIBRARY_FRAGMENT(_tensorarray_internal, library) {
  library.def("check_second_run(Tensor[] first, Tensor[] second) -> ()", &check_second_run);
}

}  // namespace tensorarray::loop
