#include "array/interpreter.h"

namespace tensorarray {
namespace {

constexpr Interpreter kNoInterpreter{[](std::mutex& mutex) { mutex.lock(); },
                                     [] { return c10::Device(c10::kCPU); }};

}  // namespace

std::atomic<const Interpreter*> interpreter{&kNoInterpreter};

}  // namespace tensorarray
