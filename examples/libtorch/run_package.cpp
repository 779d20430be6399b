// Runs a model that AOTInductor packaged, with neither Python nor TorchScript.

#include <ATen/ops/linspace.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: " << argv[0] << " PACKAGE STEPS\n";
    return 2;
  }
  try {
    const int64_t steps = std::stoll(argv[2]);
    torch::inductor::AOTIModelPackageLoader model(argv[1]);
    const at::Tensor input = at::linspace(-1, 1, steps * 2 * 3).view({steps, 2, 3});
    const at::Tensor states = model.run({input}).at(0);
    std::cout << "states " << states.size(0) << "\n";
    std::cout << "norm " << states.norm().item<double>() << "\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
