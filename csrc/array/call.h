#pragma once

#include <c10/util/Exception.h>

#include <ostream>
#include <string>

namespace tensorarray {

// The operation being run and the array it is run on. Every error message starts with one.
struct Call {
  const char* operation;
  const std::string& array_name;
};

inline std::ostream& operator<<(std::ostream& out, const Call& call) {
  out << "TensorArray." << call.operation;
  if (!call.array_name.empty()) {
    out << " on '" << call.array_name << "'";
  }
  return out << ": ";
}

}  // namespace tensorarray
