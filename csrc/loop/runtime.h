#pragma once

// What generated CPU code may ask of the library. That code includes this file and nothing of
// torch's, whose headers would take seconds to compile.

#include <stdint.h>

namespace tensorarray::loop {

struct Runtime {
  using Part = void (*)(const void* context, int64_t begin, int64_t end);

  // Throws. `fault` is the number of the check that failed, and `values` are what it saw.
  void (*fail)(int64_t fault, const int64_t* values, int count);
  // Throws if the user has pressed Ctrl-C.
  void (*poll)(Runtime* self);
  // Shares [0, count) among torch's threads, in parts of at least `grain`.
  void (*in_parallel)(int64_t count, int64_t grain, Part part, const void* context);
  int threads;
};

// `words` are the addresses of the kernel's buffers, and then the values of its symbols.
using HostKernel = void (*)(const int64_t* words, Runtime* runtime);

}  // namespace tensorarray::loop
