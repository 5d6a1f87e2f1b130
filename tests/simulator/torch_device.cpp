// Takes the place of csrc/bindings/device.cpp and csrc/cpu/: every tensor counts as being on a
// simulated device, and none can reach a CPU kernel.
#include <atomic>

#include "bindings/device.h"
#include "cpu/api.h"
#include "simulator.h"

namespace {

std::atomic<int> tensor_device{1};
thread_local int current_stream = 0;

}  // namespace

extern "C" __attribute__((visibility("default"))) void sim_place_tensors_on(int device) { tensor_device = device; }
extern "C" __attribute__((visibility("default"))) void sim_use_stream(int number) { current_stream = number; }

namespace safeops::bindings {

std::optional<int> cuda_device_of(const torch::stable::Tensor&) { return tensor_device.load(); }

void on_device(int device, const std::function<void(const cuda::Queue&)>& body) {
  struct Restore {
    ~Restore() { cudaSetDevice(0); }
  } restore;
  cudaSetDevice(device);
  body({device, sim::stream(device, current_stream)});
}

bool finds_current_stream() { return true; }

}  // namespace safeops::bindings

namespace safeops::cpu {

std::optional<Fault> run(const Job&) { throw std::logic_error("a simulated tensor reached a CPU kernel"); }
const char* instruction_set() { return "simulated"; }
void advise_huge_pages(uintptr_t, size_t) {}

}  // namespace safeops::cpu
