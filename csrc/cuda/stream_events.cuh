// Waits for the launches that did not wait, and for nothing else on the device.
//
// The event is recorded at the launch and not at the wait. By then the stream may have been destroyed or
// have begun a capture, and the work that was queued after ours need not be waited for.
#pragma once

#include <mutex>
#include <vector>

#include "cuda/launch.cuh"

namespace safeops::cuda {

// One device's. That device must be current.
class StreamEvents {
 public:
  static constexpr size_t kMostStreams = 128;

  // Comes after a launch on a stream that is not capturing. If it gets no event, the next wait is for the device.
  void record(cudaStream_t stream);
  // Covers every `record` that has returned, on any thread. If it throws, the next call still does.
  void wait();

 private:
  struct Entry {
    cudaEvent_t event = nullptr;  // null stands for the whole device
    // Not its handle, which a new stream can inherit from a destroyed one that still has work to do.
    unsigned long long stream_id = 0;
    uint64_t recorded = 0, awaited = 0;

    bool is_pending() const { return recorded != awaited; }
  };

  Entry* entry_for(cudaStream_t stream);

  std::mutex mutex_;
  std::vector<Entry> entries_{1};  // the first never has an event
};

}  // namespace safeops::cuda
