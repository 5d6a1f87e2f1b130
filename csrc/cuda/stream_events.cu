#include "cuda/stream_events.cuh"

namespace safeops::cuda {

StreamEvents::Entry* StreamEvents::entry_for(cudaStream_t stream) {
  unsigned long long id = 0;
  if (cudaStreamGetId(stream, &id) != cudaSuccess) return nullptr;
  Entry* idle = nullptr;
  for (auto entry = entries_.begin() + 1; entry != entries_.end(); ++entry) {
    if (entry->stream_id == id) return &*entry;
    if (!entry->is_pending()) idle = &*entry;
  }
  if (idle == nullptr) {
    cudaEvent_t event = nullptr;
    if (entries_.size() > kMostStreams || cudaEventCreateWithFlags(&event, cudaEventDisableTiming) != cudaSuccess) {
      return nullptr;
    }
    idle = &entries_.emplace_back(Entry{event});
  }
  idle->stream_id = id;
  return idle;
}

void StreamEvents::record(cudaStream_t stream) {
  const std::lock_guard lock(mutex_);
  Entry* entry = entry_for(stream);
  if (entry == nullptr || cudaEventRecord(entry->event, stream) != cudaSuccess) {
    cudaGetLastError();  // or the next, unrelated call would report it
    entry = &entries_.front();
  }
  ++entry->recorded;
}

void StreamEvents::wait() {
  std::unique_lock lock(mutex_);
  for (size_t number = 0; number < entries_.size(); ++number) {
    const Entry entry = entries_[number];
    if (!entry.is_pending()) continue;
    lock.unlock();  // other threads go on launching, and an event that they record again only covers more
    check(entry.event ? cudaEventSynchronize(entry.event) : cudaDeviceSynchronize(), "waiting for deferred checks");
    lock.lock();
    entries_[number].awaited = std::max(entries_[number].awaited, entry.recorded);
  }
}

}  // namespace safeops::cuda
