// Whether this build can run on a device, and what to do if it cannot.
#pragma once

#include <string>

namespace safeops::cuda {

// What to do about a cudaError_t from opening an error buffer. Empty unless the build is the cause.
std::string mismatch_advice(int status, int device);

}  // namespace safeops::cuda
