// The CUDA half, as the runtime sees it. A CPU-only build and the simulator each implement it too.
#pragma once

#include <optional>
#include <vector>

#include "core/census.h"
#include "core/fault_record.h"
#include "core/job.h"

namespace safeops {

// Error slots for launches that do not wait. The runtime shares them out, one to a call site.
inline constexpr int kDeferredSlots = 4096;

// Censuses that a device can hold until they are read.
inline constexpr int kCensusSlots = 16384;

// Whoever passes one has made `device` current.
struct Stream {
  int device;
  void* handle;
};

// Where a launch writes its fault.
struct Slot {
  enum Kind { kNone, kBorrowed, kDeferred, kCaptured };

  Kind kind = kNone;
  int number = 0;
  uint64_t context = 0;         // comes back with the fault
  bool is_conditional = false;  // write nothing if an earlier launch left a fault in this borrowed slot
  uint64_t sequence_number = next_sequence_number();  // set anew for each launch
};

class Gpu {
 public:
  virtual ~Gpu() = default;

  // Comes before any other use of `device`, which must be current: a build that does not fit the GPU
  // or its driver fails here, with advice. Later calls cost one atomic load.
  virtual void open(int device) const = 0;
  // The major number of its compute capability.
  virtual int architecture(int device) const = 0;
  virtual bool is_capturing(const Stream& stream) const = 0;
  virtual size_t workspace_bytes(const Job& job) const = 0;
  // Never waits. `workspace` is device memory of workspace_bytes(job), aligned to 16, and in order on the stream.
  virtual void enqueue(const Job& job, const Stream& stream, const Slot& slot, char* workspace) const = 0;

  // A slot for launches that this thread will wait for.
  virtual int borrow_slot(int device) const = 0;
  // Waits for the stream, and gives the slot back whatever happens.
  virtual std::optional<Fault> wait(const Stream& stream, int borrowed_slot) const = 0;

  // The devices that deferred launches have run on; with `only_flagged`, those known to hold a fault.
  // Makes no CUDA call.
  virtual std::vector<int> deferring_devices(bool only_flagged) const = 0;
  // Waits for the device's deferred launches and replays, then takes their faults.
  virtual std::vector<Fault> drain(const Stream& stream) const = 0;

  // Never waits. A slot takes one census, and is free again once it has been read.
  virtual void queue_census(const CensusJob& job, const Stream& stream, int slot) const = 0;
  // Waits for the censuses, and reads the first `count` slots.
  virtual std::vector<Census> read_censuses(const Stream& stream, int count) const = 0;
};

namespace cuda {
const Gpu& gpu();
}

}  // namespace safeops
