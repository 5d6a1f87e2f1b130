// What the bindings need from torch about CUDA devices. A CPU-only build and the simulator each
// link their own version.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <functional>

#include "cuda/api.h"

namespace safeops::bindings {

// Empty for a tensor that the CPU kernels should take.
std::optional<int> cuda_device_of(const torch::stable::Tensor& tensor);

// Runs `body` with `device` current, on torch's current stream there.
void on_device(int device, const std::function<void(const cuda::Queue&)>& body);

// Whether torch's CUDA library is loaded, and offers its current stream and a device guard.
bool finds_current_stream();

}  // namespace safeops::bindings
