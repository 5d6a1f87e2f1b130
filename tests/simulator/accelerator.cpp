// The simulated GPU as the runtime takes one: every tensor counts as being on it, and none can reach a CPU kernel.
#include <atomic>

#include "runtime/host.h"
#include "simulator.h"

namespace {

std::atomic<int> tensor_device{1};
thread_local int current_stream = 0;

void on_device(int device, const std::function<void(const safeops::Stream&)>& body) {
  struct Restore {
    int previous;
    ~Restore() { cudaSetDevice(previous); }
  } restore;
  cudaGetDevice(&restore.previous);
  cudaSetDevice(device);
  body({device, sim::stream(device, current_stream)});
}

}  // namespace

extern "C" {

SAFEOPS_API void sim_place_tensors_on(int device) { tensor_device = device; }
SAFEOPS_API void sim_use_stream(int number) { current_stream = number; }

SAFEOPS_API const safeops::runtime::Accelerator* sim_accelerator() {
  static const safeops::runtime::Accelerator accelerator{&safeops::cuda::gpu(), on_device,
                                                         [] { return tensor_device.load(); }};
  return &accelerator;
}
}
