// Runs a job on its device, and sends what it finds where the options say.
#pragma once

#include "runtime/host.h"

namespace safeops::runtime {

inline constexpr int kHostMemory = -1;

// Where a call was made, as JSON. Empty leaves it to the stack.
struct Location {
  Text json;
  bool is_traced = false;  // then it is relative to the compiled region, and the stack says the rest
};

// Faults of one site are merged while they wait.
struct Site {
  Text op;
  Text subject;  // tells apart the launches of one call
  bool is_backward;
  Location location;
  int device;  // a CUDA device, or kHostMemory
};

struct Launch {
  Site site;
  OnFault on_fault;
  // The caller's own tensor is written, and must be left as it was by a fault that is raised.
  bool is_in_place;
  // JSON from which Python maps a kernel's report back to the caller's arguments.
  std::function<std::string()> operands;
  // Device memory that outlives the job on its stream.
  std::function<char*(size_t bytes)> workspace;
};

// On a GPU, a fault to raise comes out of the next raise_if_faulted() on this thread.
SAFEOPS_API void launch(Job& job, const Launch& launch);

// Waits, once, for this thread's launches whose faults are raised.
SAFEOPS_API void raise_if_faulted();

// Whether the current stream of a device is capturing a graph, and so cannot wait.
SAFEOPS_API bool is_capturing(int device);

// The major number of a device's compute capability, or 0 for the host.
SAFEOPS_API int architecture(int device);

// After a launch or a wait threw: whether the job had written to its destination by then.
SAFEOPS_API bool threw_after_writing();

// Every launch is made inside this, so that a call waits once however many it makes.
template <class Body>
void with_one_wait(const Body& body) {
  raise_if_faulted();  // a hook or a dispatch mode may call one op inside another
  try {
    body();
  } catch (...) {
    raise_if_faulted();  // the fault came first
    throw;
  }
  raise_if_faulted();
}

// Whether a scan of host memory finds anything. It reports nothing.
SAFEOPS_API bool offends(const Job& job);

// In the simulator, host memory is on a device too.
SAFEOPS_API int device_to_run_on(int device);
// The next in the order of all faults.
SAFEOPS_API uint64_t sequence_number();

// For watch(). The first is for host memory. The second does nothing, and returns false, during the capture of a graph.
SAFEOPS_API Census take_census(const CensusJob& job);
SAFEOPS_API bool queue_census(const CensusJob& job, int device, int slot);
SAFEOPS_API std::vector<Census> read_censuses(int device, int count);

SAFEOPS_API bool is_any_device_flagged();
// Waits for deferred launches, and appends their faults even if a later device fails. False during a capture,
// which a wait would break.
SAFEOPS_API bool drain(bool only_flagged, std::vector<Report>& reports);

}  // namespace safeops::runtime
