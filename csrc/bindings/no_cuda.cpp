// Takes the place of device.cpp and csrc/cuda/ in a CPU-only build.
#include "bindings/device.h"

namespace safeops {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "safeops: got a CUDA tensor, but this safeops was built for the CPU only. Install a CUDA wheel (its version "
      "ends like +cu128), or build it again with a CUDA toolkit (nvcc on PATH, or CUDA_HOME) and SAFEOPS_CUDA=1");
}

}  // namespace

namespace bindings {

std::optional<int> cuda_device_of(const torch::stable::Tensor& tensor) {
  if (tensor.is_cuda()) refuse();
  return std::nullopt;
}
void on_device(int, const std::function<void(const cuda::Queue&)>&) { refuse(); }
bool finds_current_stream() { return false; }

}  // namespace bindings

namespace cuda {

bool is_capturing(const Queue&) { refuse(); }
size_t workspace_bytes(const Job&) { refuse(); }
std::optional<Fault> run(const Job&, const Queue&, const Route&, char*) { refuse(); }
std::vector<int> deferring_devices(bool) { return {}; }
std::vector<Fault> drain(const Queue&) { refuse(); }

}  // namespace cuda
}  // namespace safeops
