#include "bindings/device.h"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include "cuda/support.h"

namespace safeops::bindings {
namespace {

using GetStream = AOTITorchError (*)(int32_t device, void** stream);

// Looked up at run time: a direct reference would stop the import beside a CPU-only torch.
GetStream stream_getter() {
  static const GetStream getter = []() -> GetStream {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return library ? reinterpret_cast<GetStream>(dlsym(library, "aoti_torch_get_current_cuda_stream")) : nullptr;
  }();
  return getter;
}

}  // namespace

std::optional<int> cuda_device_of(const torch::stable::Tensor& tensor) {
  return tensor.is_cuda() ? std::optional<int>(tensor.get_device_index()) : std::nullopt;
}

void on_device(int device, const std::function<void(const cuda::Queue&)>& body) {
  // Stream 0 is no fallback: it would race with the work on torch's stream.
  if (!finds_current_stream()) {
    throw std::runtime_error("safeops: this build of torch offers no CUDA stream. Install one for NVIDIA GPUs");
  }
  const torch::stable::accelerator::DeviceGuard guard(device);
  cuda::open_channel(device);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(stream_getter()(device, &stream));
  body({device, stream});
}

bool finds_current_stream() { return stream_getter() != nullptr; }

}  // namespace safeops::bindings
