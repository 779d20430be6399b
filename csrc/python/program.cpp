#include "python/program.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "loop/generators.h"
#include "loop/program.h"

namespace tensorarray::python {
namespace {

using loop::Body;
using loop::make_instruction;
using loop::Size;
using Numbers = std::vector<size_t>;

auto host_kernel(const loop::KernelLibrary& library, const std::string& name, Numbers buffers,
                 Numbers symbols) {
  return make_instruction(
      loop::Kernel{loop::HostFunction{library, library.find(name)}, buffers, symbols});
}

auto device_kernel(const cuda::LoadedKernel& kernel, Numbers buffers, Numbers symbols) {
  return make_instruction(loop::Kernel{kernel, buffers, symbols});
}

// `inputs` pairs each view with the tensor that stands for it among the arguments.
auto operator_call(const c10::FunctionSchema& schema, const py::tuple& arguments,
                   const py::dict& keywords,
                   const std::vector<std::pair<at::Tensor, loop::View>>& inputs,
                   std::vector<loop::OperatorCall::Number> numbers,
                   std::vector<std::optional<loop::View>> results, size_t number) {
  const torch::jit::ToIValueAllowNumbersAsTensors numbers_as_tensors(true);
  loop::OperatorCall call{
      schema,
      torch::jit::createStackForSchema(schema, arguments, py::kwargs(keywords), std::nullopt),
      {},
      std::move(numbers),
      std::move(results),
      number};
  const auto note = [&](const c10::IValue& value, size_t argument, std::optional<size_t> item) {
    for (const auto& [stand_in, view] : inputs) {
      if (value.isTensor() && value.toTensor().is_same(stand_in)) {
        call.inputs.push_back({view, argument, item});
      }
    }
  };
  for (size_t argument = 0; argument < call.arguments.size(); ++argument) {
    const c10::IValue& value = call.arguments[argument];
    note(value, argument, std::nullopt);
    for (size_t item = 0; value.isList() && item < value.toListRef().size(); ++item) {
      note(value.toListRef()[item], argument, item);
    }
  }
  TORCH_INTERNAL_ASSERT(call.inputs.size() == inputs.size());
  return make_instruction(std::move(call));
}

// A function that makes an instruction of that kind from its fields.
template <typename Kind, typename... Fields>
auto from_fields(Fields... fields) {
  return make_instruction(Kind{std::move(fields)...});
}

void raise_if_interrupted() {
  const py::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() != 0) {
    throw py::error_already_set();
  }
}

// For those of the buffers that are the program's results.
std::vector<at::Tensor> allocate(const loop::Program& program, const Numbers& buffers,
                                 const std::vector<int64_t>& symbols) {
  std::vector<at::Tensor> tensors;
  for (const size_t number : buffers) {
    tensors.push_back(program.buffers.at(number).allocate(symbols));
  }
  return tensors;
}

// Returns the number and the values of a check that failed, if one did.
std::optional<std::pair<int64_t, std::vector<int64_t>>> run_program(
    const loop::Program& program, const std::vector<at::Tensor>& given,
    const std::vector<int64_t>& symbols) {
  const py::gil_scoped_release release;
  try {
    program.run(given, symbols, raise_if_interrupted);
  } catch (const loop::FailedCheck& failed) {
    return std::pair(failed.fault, failed.values);
  }
  return std::nullopt;
}

// For a `with` block. In C++, so that Ctrl-C cannot come between a change and its undoing.
struct GeneratorsBlock {
  loop::GeneratorStates states;
  std::unique_ptr<loop::OwnGenerators> generators = nullptr;

  void enter() { generators = std::make_unique<loop::OwnGenerators>(states); }
  void exit(const py::args&) { generators.reset(); }
};

// From the CPU or to it. It waits by itself, since torch's sync debug mode would blame the user's
// call for a blocking copy.
at::Tensor copied_to(const at::Tensor& tensor, c10::Device device) {
  const c10::Device gpu = device.is_cpu() ? tensor.device() : device;
  const bool waits = cuda::kBuilt && gpu.is_cuda();
  at::Tensor copy = tensor.to(device, tensor.scalar_type(), /*non_blocking=*/waits, /*copy=*/true);
  if (waits) {
    cuda::wait_for_current_stream(gpu);
  }
  return copy;
}

}  // namespace

void add_program_type(py::module_& module) {
  using loop::Buffer;
  using Sizes = std::vector<Size>;
  const py::module_local local;
  py::class_<Size>(module, "Size", local).def(py::init<int64_t, decltype(Size::terms)>());
  py::class_<loop::View>(module, "BufferView", local)
      .def(py::init<size_t, Size, Sizes, Sizes, bool>());
  py::enum_<Buffer::Origin>(module, "Origin", local)
      .value("GIVEN", Buffer::Origin::Given)
      .value("GIVEN_WITH_ANY_STRIDES", Buffer::Origin::GivenWithAnyStrides)
      .value("TEMPORARY", Buffer::Origin::Temporary)
      .value("LATER", Buffer::Origin::Later);
  py::class_<Buffer>(module, "Buffer", local)
      .def(py::init<Buffer::Origin, Sizes, at::ScalarType, c10::Device,
                    std::optional<at::Tensor>>());
  py::class_<loop::KernelLibrary>(module, "KernelLibrary", local).def(py::init<std::string>());
  py::class_<cuda::KernelLaunch>(module, "KernelLaunch", local)
      .def(py::init<std::string, unsigned, unsigned, unsigned>());
  py::class_<cuda::LoadedKernel>(module, "LoadedKernel", local)
      .def("largest_cluster", torch::wrap_pybind_function(&cuda::largest_cluster));
  py::class_<loop::Instruction, std::shared_ptr<loop::Instruction>>(module, "Instruction", local);
  py::class_<loop::Program>(module, "Program", local)
      .def(py::init<std::vector<Buffer>, size_t, size_t, Body>())
      .def("allocate", torch::wrap_pybind_function(&allocate))
      .def("run", torch::wrap_pybind_function(&run_program));
  py::class_<GeneratorsBlock>(module, "OwnGenerators", local)
      .def(py::init<loop::GeneratorStates>())
      .def("__enter__", &GeneratorsBlock::enter)
      .def("__exit__", &GeneratorsBlock::exit);

  module.def("has_own_generators", &loop::has_own_generators);
  module.def("advance_default_generator",
             torch::wrap_pybind_function(&loop::advance_default_generator));
  module.def("failed_call", [] { return loop::failed_call(); });
  module.def("host_kernel", torch::wrap_pybind_function(&host_kernel));
  module.def("is_capturing", torch::wrap_pybind_function(&cuda::is_capturing));
  // Without the GIL, since it may wait for the GPU.
  module.def("copied_to", torch::wrap_pybind_function_no_gil(&copied_to));
  module.def("load_kernels", torch::wrap_pybind_function_no_gil(&cuda::load));
  module.def("device_kernel", torch::wrap_pybind_function(&device_kernel));
  module.def("operator_call", torch::wrap_pybind_function(&operator_call));
  module.def("loop",
             &from_fields<loop::Loop, size_t, std::optional<size_t>, Size, Size, bool, Body>);
  module.def("while_loop", &from_fields<loop::While, loop::View, Body>);
  module.def("branch", &from_fields<loop::Branch, std::variant<Size, loop::View>, Body, Body>);
  module.def("let", &from_fields<loop::Let, size_t, loop::View, Numbers, Body>);
  module.def("redraw", &from_fields<loop::Redraw, c10::Device, loop::View, Body>);
  module.def("window", &from_fields<loop::Window, size_t, size_t, Size, Size>);
  module.attr("can_load_kernels") = cuda::can_load_kernels();
}

}  // namespace tensorarray::python
