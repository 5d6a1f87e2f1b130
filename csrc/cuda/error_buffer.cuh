// The host side of Note [How a fault travels]: one device's records and host flags.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <shared_mutex>

#include "core/gpu.h"
#include "cuda/launch.cuh"
#include "cuda/stream_events.cuh"

namespace safeops::cuda {

inline constexpr int kBorrowedSlots = 64;

class ErrorBuffer {
 public:
  // Enqueues all the kernels of one call.
  using Enqueue = std::function<void(Launch)>;

  // Opens the buffer on first use. The device must be current.
  static ErrorBuffer& of(int device);

  static std::vector<int> deferring_devices(bool only_flagged);

  void run(cudaStream_t stream, const Slot& slot, const Enqueue& enqueue);
  // For kernels that report through no slot, on a stream that is not capturing.
  void run_unawaited(cudaStream_t stream, const Enqueue& enqueue);
  // Waits for those, and for the deferred launches outside graphs.
  void wait_for_launches();
  int borrow();
  std::optional<Fault> wait(cudaStream_t stream, int borrowed);

  int architecture() const { return architecture_; }
  bool has_deferred() const { return deferred_in_use_ > 0; }
  bool is_flagged() const { return flags_[kDeferredFlag] != 0; }
  std::vector<Fault> drain(cudaStream_t stream);

 private:
  // Each waiting call borrows a record and a host flag of its own. Deferred records share the last flag.
  static constexpr int kDeferredFlag = kBorrowedSlots;

  explicit ErrorBuffer(int device);
  Launch launch_on(cudaStream_t stream, const Sink& sink) const;
  int lane_of(cudaStream_t stream);
  void run_deferred(cudaStream_t stream, const Slot& slot, const Enqueue& enqueue);
  void run_and_record(const Launch& launch, const Enqueue& enqueue);
  void give_back(int borrowed);
  std::vector<Fault> take(cudaStream_t stream, int first, int count, int flag);

  int device_;
  int multiprocessors_;
  int architecture_;
  Record* records_;
  volatile unsigned* flags_;
  unsigned* device_flags_;

  std::mutex mutex_;  // guards the two vectors, and writes to deferred_in_use_
  std::condition_variable record_returned_;
  std::vector<int> free_records_;
  std::vector<cudaStream_t> streams_;
  std::atomic<int> deferred_in_use_{0};
  StreamEvents events_;
  std::atomic<bool> has_graphs_{false};
  // Shared by deferred launches, and held alone while their records are read and cleared.
  std::shared_mutex draining_;
};

}  // namespace safeops::cuda
