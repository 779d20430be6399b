#pragma once

// A loop's forward or backward pass, as loops/_compiler/ir describes it. The instructions here are
// those that the host runs: regions, calls of generated kernels, and calls of ATen.

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <variant>

#include "cuda/launchers.h"
#include "loop/frame.h"
#include "loop/runtime.h"

namespace tensorarray::loop {

// It has no state, so threads may share one.
struct Instruction {
  virtual ~Instruction() = default;
  virtual void run(Frame& frame) const = 0;
};
using Body = std::vector<std::shared_ptr<Instruction>>;

// A shared library of generated kernels. It is unloaded with the last of them.
class KernelLibrary {
 public:
  explicit KernelLibrary(const std::string& path);
  HostKernel find(const std::string& name) const;

 private:
  std::shared_ptr<void> handle_;
};

struct HostFunction {
  KernelLibrary library;
  HostKernel function;
};

struct Kernel {
  std::variant<HostFunction, cuda::LoadedKernel> code;
  std::vector<size_t> buffers;
  std::vector<size_t> symbols;

  void run(Frame& frame) const;
};

struct OperatorCall {
  struct Input {
    View view;
    size_t argument;
    std::optional<size_t> item;  // Its place, if the argument is a list.
  };
  // An integer among the arguments that is known only at run time.
  using Number = std::tuple<Size, size_t, std::optional<size_t>>;
  // Not a handle, which dangles once the library that defined the operator is destroyed.
  c10::FunctionSchema schema;
  std::vector<c10::IValue> arguments;  // With stand-ins for the inputs.
  std::vector<Input> inputs;
  std::vector<Number> numbers;  // Each with its argument and its item, as for an input.
  std::vector<std::optional<View>> results;  // Where to copy the tensors that it returns.
  size_t number;                             // Among the program's calls.

  void run(Frame& frame) const;
};

// The number of the call that has made this thread's last run fail, if a call has.
std::optional<size_t>& failed_call();

struct Loop {
  size_t first;
  std::optional<size_t> count;
  Size total;
  Size stride;
  bool descends;
  Body body;

  void run(Frame& frame) const;
};

struct While {
  View goes_on;
  Body body;

  void run(Frame& frame) const;
};

struct Branch {
  std::variant<Size, View> condition;
  Body body;
  Body otherwise;

  void run(Frame& frame) const;
};

struct Let {
  size_t symbol;
  View source;
  std::vector<size_t> allocations;
  Body body;

  void run(Frame& frame) const;
};

struct Redraw {
  c10::Device device;
  View state;
  Body body;

  void run(Frame& frame) const;
};

struct Window {
  size_t window;
  size_t source;
  Size first;
  Size count;

  void run(Frame& frame) const;
};

template <typename Kind>
std::shared_ptr<Instruction> make_instruction(Kind kind) {
  struct Held final : Instruction {
    explicit Held(Kind kind) : kind(std::move(kind)) {}
    void run(Frame& frame) const override { kind.run(frame); }
    Kind kind;
  };
  return std::make_shared<Held>(std::move(kind));
}

// What a kernel throws when one of its checks fails.
struct FailedCheck {
  int64_t fault;
  std::vector<int64_t> values;
};

struct Program {
  std::vector<Buffer> buffers;  // Those that the caller gives come first.
  size_t symbol_count;          // So do those of these.
  size_t call_count;
  Body body;

  // `on_poll` is called a few times a second, and may throw.
  void run(const std::vector<at::Tensor>& given, std::vector<int64_t> symbols,
           void (*on_poll)()) const;
};

}  // namespace tensorarray::loop
