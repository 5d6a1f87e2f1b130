// The host side of Note [How a fault travels]: one device's records and bells.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <shared_mutex>

#include "cuda/api.h"
#include "cuda/launch.cuh"

namespace safeops::cuda {

inline constexpr int kWaitingRecords = 64;

class Channel {
 public:
  // Enqueues all the kernels of one call.
  using Enqueue = std::function<void(Launch)>;

  // Opens the channel on first use. The device must be current.
  static Channel& of(int device);

  void run_unchecked(cudaStream_t stream, const Enqueue& enqueue) const;
  std::optional<Fault> run_and_wait(cudaStream_t stream, const Enqueue& enqueue);
  void run_deferred(cudaStream_t stream, const Route& route, const Enqueue& enqueue);

  bool has_deferred() const { return deferred_in_use_ > 0; }
  bool has_rung() const { return bells_[kDeferredBell] != 0; }
  std::vector<Fault> drain(cudaStream_t stream);

 private:
  // Each waiting call borrows a record and a bell of its own. Deferred records share the last bell.
  static constexpr int kDeferredBell = kWaitingRecords;
  class Loan;

  explicit Channel(int device);
  Launch launch_on(cudaStream_t stream, const Sink& sink) const;
  int lane_of(cudaStream_t stream);
  std::optional<Fault> settle(cudaStream_t stream, int record);
  std::vector<Fault> take(cudaStream_t stream, int first, int count, int bell);

  int device_;
  int multiprocessors_;
  int architecture_;
  Record* records_;
  volatile unsigned* bells_;
  unsigned* device_bells_;

  std::mutex mutex_;  // guards the two vectors, and writes to deferred_in_use_
  std::condition_variable record_returned_;
  std::vector<int> free_records_;
  std::vector<cudaStream_t> streams_;
  std::atomic<int> deferred_in_use_{0};
  // Shared by deferred launches, and held alone while their records are read and cleared.
  std::shared_mutex draining_;
};

}  // namespace safeops::cuda
