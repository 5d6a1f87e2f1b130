// The CUDA half, as the bindings see it. No torch headers here or below, and no CUDA headers here.
#pragma once

#include <optional>
#include <vector>

#include "core/job.h"
#include "core/tally.h"

namespace safeops::cuda {

// Records for calls that do not wait. Python shares them out, one to a call site.
inline constexpr int kDeferredRecords = 4096;

// The caller has made `device` current.
struct Queue {
  int device;
  void* stream;
};

// Where a fault goes. With no context the call waits and returns it.
struct Route {
  uint64_t context = 0;
  int record = 0;
  bool is_captured = false;
};

bool is_capturing(const Queue& queue);

size_t workspace_bytes(const Job& job);

// `workspace` is device memory of workspace_bytes(job), aligned to 16, and in order on the stream.
std::optional<Fault> run(const Job& job, const Queue& queue, const Route& route, char* workspace);

// The devices that deferred calls have run on; with `only_rung`, those known to hold a fault.
// Makes no CUDA call.
std::vector<int> deferring_devices(bool only_rung);

// Waits for the device, then takes its deferred faults.
std::vector<Fault> drain(const Queue& queue);

}  // namespace safeops::cuda
