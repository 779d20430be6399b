#include "python/program.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "kernels/page_faults.h"
#include "loop/chunks.h"

namespace tensorarray::python {
namespace {

using loop::Operand;
using loop::Program;

using NamedKernel = std::pair<std::string, std::vector<Operand>>;

void add_kernels(Program& program, const std::vector<NamedKernel>& kernels, int64_t tile_rows) {
  loop::FusedKernels fused{{}, tile_rows};
  for (const auto& [name, operands] : kernels) {
    const cpu::Kernel kernel = cpu::find_kernel(name);
    TORCH_INTERNAL_ASSERT(kernel && operands.size() <= cpu::kMaxOperands);
    fused.calls.push_back({kernel, operands, /*is_matmul=*/name.rfind("matmul", 0) == 0});
  }
  auto& instructions = program.phases.back().instructions;
  if (const loop::KernelCall& first = fused.calls.at(0);
      first.is_matmul && first.operands.at(2).sizes.size() == 3) {
    TORCH_INTERNAL_ASSERT(fused.calls.size() == 1);
    instructions.emplace_back(loop::PanelMatmul{first});
  } else {
    instructions.emplace_back(std::move(fused));
  }
}

void add_generated_kernel(Program& program, const std::string& binary, const std::string& name,
                          c10::Device device, unsigned blocks, unsigned threads,
                          unsigned shared_bytes, std::vector<Operand> operands,
                          bool has_independent_steps) {
  TORCH_INTERNAL_ASSERT(cuda::can_load_kernels());
  if constexpr (cuda::kBuilt) {
    program.phases.back().instructions.emplace_back(loop::GeneratedKernel{
        {cuda::load(binary, name, shared_bytes, device), device, blocks, threads, shared_bytes},
        std::move(operands),
        has_independent_steps});
  }
}

// `inputs` pairs each operand with the tensor that stands for it among the arguments.
void add_operator(Program& program, const std::string& name, const std::string& overload,
                  const py::tuple& arguments, const py::dict& keywords,
                  const std::vector<std::pair<at::Tensor, Operand>>& inputs,
                  std::vector<std::optional<Operand>> results) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
  const torch::jit::ToIValueAllowNumbersAsTensors numbers_as_tensors(true);
  loop::OperatorCall call{
      op.schema(),
      torch::jit::createStackForSchema(op.schema(), arguments, py::kwargs(keywords), std::nullopt),
      {},
      std::move(results)};
  const auto note = [&](const c10::IValue& value, size_t argument, std::optional<size_t> item) {
    for (const auto& [stand_in, operand] : inputs) {
      if (value.isTensor() && value.toTensor().is_same(stand_in)) {
        call.inputs.push_back({operand, argument, item});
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
  program.phases.back().instructions.emplace_back(std::move(call));
}

void run_once(const Program& program, const std::vector<at::Tensor>& buffers) {
  const py::gil_scoped_release release;
  program.run(loop::windows_of(buffers), 1);
}

void raise_if_interrupted() {
  const py::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() != 0) {
    throw py::error_already_set();
  }
}

std::pair<std::vector<at::Tensor>, int64_t> run_in_chunks(const Program& program,
                                                          const loop::Chunks& chunks,
                                                          const std::vector<at::Tensor>& buffers,
                                                          const std::vector<at::Tensor>& carries,
                                                          int64_t steps) {
  const py::gil_scoped_release release;
  return loop::run_in_chunks(program, chunks, buffers, carries, steps,
                             [] { raise_if_interrupted(); });
}

}  // namespace

void add_program_type(py::module_& module) {
  using Sizes = std::vector<int64_t>;
  py::class_<Operand>(module, "Operand", py::module_local())
      .def(py::init<int64_t, int64_t, int64_t, Sizes, Sizes, int64_t, bool>());
  py::class_<Program>(module, "Program", py::module_local())
      .def(py::init<>())
      .def_readwrite("descends", &Program::descends)
      .def_readwrite("goes_on", &Program::goes_on)
      .def("add_phase",
           [](Program& program, bool per_step) { program.phases.push_back({per_step, {}}); })
      .def("add_kernels", torch::wrap_pybind_function(&add_kernels))
      .def("add_generated_kernel", torch::wrap_pybind_function(&add_generated_kernel))
      .def("add_operator", torch::wrap_pybind_function(&add_operator))
      .def("run_once", torch::wrap_pybind_function(&run_once))
      .def("run_in_chunks", torch::wrap_pybind_function(&python::run_in_chunks));
  py::class_<loop::Chunks>(module, "Chunks", py::module_local())
      .def(py::init<int64_t, std::vector<size_t>, std::vector<size_t>>())
      .def_readwrite("steps", &loop::Chunks::steps);
  module.attr("can_load_kernels") = cuda::can_load_kernels();
  module.attr("instruction_set") = cpu::instruction_set();
  module.attr("panel_width") = cpu::panel_width();
  module.def("prepare_to_fill", &prepare_to_fill);
  module.def("has_kernel",
             [](const std::string& name) { return cpu::find_kernel(name) != nullptr; });
}

}  // namespace tensorarray::python
