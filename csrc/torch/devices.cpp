#include "torch/devices.h"

#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <torch/csrc/stable/c/shim.h>

#include "runtime/host.h"

namespace safeops::ops {
namespace {

// Looked up at run time: a direct reference would need a toolkit to build, and a CUDA build of torch to load.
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
  TorchCudaFunction<int32_t, void**> create_guard{"aoti_torch_create_cuda_guard"};
  TorchCudaFunction<void*> delete_guard{"aoti_torch_delete_cuda_guard"};
};

const TorchCuda& torch_cuda() {
  static const TorchCuda functions;
  return functions;
}

void on_cuda_device(int device, const std::function<void(const Stream&)>& body) {
  // Stream 0 is no fallback: it would race with the work on torch's stream.
  TORCH_CHECK(finds_current_stream(),
              "safeops: this build of torch offers no CUDA stream. Install one for NVIDIA GPUs");
  // Our own copy of the runtime goes by the current context, which this sets. A new thread has none, which means
  // device 0 to both copies.
  void* handle = nullptr;
  TORCH_CHECK(torch_cuda().create_guard.call(device, &handle) == AOTI_TORCH_SUCCESS,
              "safeops: cannot use cuda:", device);
  const std::unique_ptr<void, AOTITorchError (*)(void*)> guard(handle, torch_cuda().delete_guard.call);
  runtime::own_gpu().open(device);
  void* stream = nullptr;
  TORCH_CHECK(torch_cuda().get_stream.call(device, &stream) == AOTI_TORCH_SUCCESS,
              "safeops: no stream on cuda:", device);
  body({device, stream});
}

// Through the C functions, since at::parallel_for would inline another OpenMP's calls here.
int thread_count() {
  uint32_t threads = 1;
  return torch_get_num_threads(&threads) == AOTI_TORCH_SUCCESS ? static_cast<int>(threads) : 1;
}

void run_on_threads(int64_t tasks, void (*range)(int64_t, int64_t, void*), void* body) {
  TORCH_CHECK(torch_parallel_for(0, tasks, 1, range, body) == AOTI_TORCH_SUCCESS,
              "safeops: torch's thread pool failed");
}

}  // namespace

void connect_devices() {
  static const runtime::Accelerator cuda{&runtime::own_gpu(), on_cuda_device, nullptr};
  runtime::exchange_accelerator(&cuda);
  runtime::use_thread_pool({thread_count, run_on_threads});
  runtime::use_host_allocator({c10::alloc_cpu, c10::free_cpu});
}

bool finds_current_stream() {
  const TorchCuda& torch = torch_cuda();
  return torch.get_stream.call && torch.create_guard.call && torch.delete_guard.call;
}

}  // namespace safeops::ops
