#include "bindings/device.h"

#include <dlfcn.h>

#include <memory>

#include "cuda/support.h"

namespace safeops::bindings {
namespace {

// Looked up at run time: a direct reference would stop the import beside a CPU-only torch.
template <class... Parameters>
struct TorchCudaFunction {
  explicit TorchCudaFunction(const char* name) {
    void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    if (library) call = reinterpret_cast<decltype(call)>(dlsym(library, name));
  }

  AOTITorchError (*call)(Parameters...) = nullptr;
};

struct TorchCuda {
  TorchCudaFunction<int32_t, void**> get_stream{"aoti_torch_get_current_cuda_stream"};
  // Not the stable DeviceGuard: it guards "the accelerator", which is a PrivateUse1 backend once one is registered.
  TorchCudaFunction<int32_t, void**> create_guard{"aoti_torch_create_cuda_guard"};
  TorchCudaFunction<void*> delete_guard{"aoti_torch_delete_cuda_guard"};
};

const TorchCuda& torch_cuda() {
  static const TorchCuda functions;
  return functions;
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
  // This makes the device's primary context current, which is what our own copy of the runtime goes by.
  void* handle = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_cuda().create_guard.call(device, &handle));
  const std::unique_ptr<void, AOTITorchError (*)(void*)> guard(handle, torch_cuda().delete_guard.call);
  cuda::open_channel(device);
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(torch_cuda().get_stream.call(device, &stream));
  body({device, stream});
}

bool finds_current_stream() {
  const TorchCuda& torch = torch_cuda();
  return torch.get_stream.call && torch.create_guard.call && torch.delete_guard.call;
}

}  // namespace safeops::bindings
