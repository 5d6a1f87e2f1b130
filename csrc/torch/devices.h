// Lends torch's threads and CUDA streams to the kernel library.
#pragma once

namespace safeops::ops {

void connect_devices();

// Whether torch's CUDA library is loaded, and offers its current stream and a device guard.
bool finds_current_stream();

}  // namespace safeops::ops
