// Whether this build can run on a device, and what to do if it cannot.
#pragma once

#include <string>

namespace safeops::cuda {

// Comes before any other use of `device`, which must be current: a build that does not fit the GPU
// or its driver fails here, with advice. Later calls cost one atomic load.
void open_channel(int device);

// What to do about a cudaError_t from opening a channel. Empty unless the build is the cause.
std::string mismatch_advice(int status, int device);

}  // namespace safeops::cuda
