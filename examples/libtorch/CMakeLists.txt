cmake_minimum_required(VERSION 3.18)
project(libtorch_examples CXX)

# Torch's own package file enables CUDA for a CUDA build of torch, which needs a full toolkit.
# A program that only loads models needs just these libraries.
set(TORCH_ROOT "" CACHE PATH "libtorch, or the folder of the torch package")
find_path(TORCH_INCLUDE ATen/ATen.h PATHS "${TORCH_ROOT}/include" NO_DEFAULT_PATH REQUIRED)
file(GLOB TORCH_LIBRARIES "${TORCH_ROOT}/lib/libtorch.so" "${TORCH_ROOT}/lib/libtorch_cpu.so"
     "${TORCH_ROOT}/lib/libc10.so")

foreach(program run_model run_package)
  add_executable(${program} ${program}.cpp)
  target_compile_features(${program} PRIVATE cxx_std_20)
  target_include_directories(${program} SYSTEM PRIVATE "${TORCH_INCLUDE}")
  # libtorch.so brings in the CUDA kernels, though the program uses none of its symbols.
  target_link_libraries(${program} PRIVATE -Wl,--no-as-needed ${TORCH_LIBRARIES} ${CMAKE_DL_LIBS})
endforeach()
