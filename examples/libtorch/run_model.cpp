// Runs a saved scripted model that uses TensorArrays, forward and backward, without Python.

#include <ATen/ops/linspace.h>
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: " << argv[0] << " LIBTENSORARRAY MODEL\n";
    return 2;
  }
  // Loading the library registers the class and the operators that the model refers to.
  if (dlopen(argv[1], RTLD_NOW) == nullptr) {
    std::cerr << dlerror() << "\n";
    return 1;
  }
  try {
    torch::jit::Module model = torch::jit::load(argv[2]);
    const at::Tensor input = at::linspace(-1, 1, 5 * 2 * 3).view({5, 2, 3}).requires_grad_();
    const at::Tensor loss = model.forward({input}).toTensor().square().sum();
    loss.backward();
    std::cout << "loss " << loss.item<double>() << "\n";
    std::cout << "input gradient " << input.grad().norm().item<double>() << "\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
