#include <pthread.h>

#include <array>
#include <numeric>

#include "cuda/error_buffer.cuh"
#include "cuda/support.h"

namespace safeops::cuda {
namespace {

// Static, so that it needs no cudaMalloc. Under lazy loading it still takes its room at the first call.
__device__ Record record_pool[kBorrowedSlots + kDeferredSlots];

__global__ void count_replay_kernel(Record* record) {
  if (threadIdx.x == 0) atomicAdd(&record->replays, Word{1});
}

// Never freed: at exit the CUDA runtime may be gone before a destructor runs.
std::array<std::atomic<ErrorBuffer*>, kMaxDevices> buffers{};
std::atomic<int> device_limit{0};

void check_opening(cudaError_t status, int device) {
  if (const std::string advice = mismatch_advice(status, device); !advice.empty()) {
    cudaGetLastError();  // or the next, unrelated call would report it again
    throw std::runtime_error("safeops: " + advice + ". `safeops info` describes the build and this machine");
  }
  check(status,
        "opening the error buffer (inside a CUDA graph capture, first warm up with one safeops call on this device)");
}

// Lets this thread allocate, or wait for a stream, while another stream is being captured by any thread.
// By default that would fail, and end the capture too.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(int device) { check_opening(cudaThreadExchangeStreamCaptureMode(&mode_), device); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

std::optional<Fault> fault_in(const Record& record) {
  for (int rank = 0; rank < kFaultKinds; ++rank) {
    const auto kind = static_cast<FaultKind>(rank);
    if (record.tallies[kind].count == 0) continue;
    return Fault{kind, record.tallies[kind].unpack(), record.sequence_number, record.context, record.repeats};
  }
  return std::nullopt;
}

}  // namespace

ErrorBuffer::ErrorBuffer(int device) : device_(device), free_records_(kBorrowedSlots) {
  const RelaxedCapture relaxed(device);
  int current = -1;
  check_opening(cudaGetDevice(&current), device);
  if (current != device) check_opening(cudaErrorInvalidDevice, device);
  check_opening(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device), device);
  check_opening(cudaDeviceGetAttribute(&architecture_, cudaDevAttrComputeCapabilityMajor, device), device);

  void *records = nullptr, *flags = nullptr, *device_flags = nullptr;
  constexpr size_t kFlagBytes = (kDeferredFlag + 1) * sizeof(unsigned);
  check_opening(cudaGetSymbolAddress(&records, record_pool), device);
  check_opening(cudaHostAlloc(&flags, kFlagBytes, cudaHostAllocMapped | cudaHostAllocPortable), device);
  std::memset(flags, 0, kFlagBytes);
  check_opening(cudaHostGetDevicePointer(&device_flags, flags, 0), device);
  records_ = static_cast<Record*>(records);
  flags_ = static_cast<unsigned*>(flags);
  device_flags_ = static_cast<unsigned*>(device_flags);
  std::iota(free_records_.begin(), free_records_.end(), 0);
}

ErrorBuffer& ErrorBuffer::of(int device) {
  std::atomic<ErrorBuffer*>& slot = buffers.at(device);
  if (slot == nullptr) {
    static std::mutex opening;
    const std::lock_guard lock(opening);
    // A forked child has neither the CUDA context nor the pinned flags, so it must never poll them.
    [[maybe_unused]] static const int on_fork = pthread_atfork(nullptr, nullptr, [] { device_limit = 0; });
    if (slot == nullptr) slot = new ErrorBuffer(device);
    device_limit = std::max<int>(device_limit, device + 1);
  }
  return *slot;
}

Launch ErrorBuffer::launch_on(cudaStream_t stream, const Sink& sink) const {
  return {stream, multiprocessors_, architecture_ >= 9, sink};
}

void ErrorBuffer::run(cudaStream_t stream, const Slot& slot, const Enqueue& enqueue) {
  if (slot.kind == Slot::kNone) return enqueue(launch_on(stream, {}));
  if (slot.kind != Slot::kBorrowed) return run_deferred(stream, slot, enqueue);
  enqueue(launch_on(stream, {records_ + slot.number, device_flags_ + slot.number, slot.sequence_number, slot.context, 0,
                             false, false}));
}

int ErrorBuffer::borrow() {
  std::unique_lock lock(mutex_);
  record_returned_.wait(lock, [&] { return !free_records_.empty(); });
  const int borrowed = free_records_.back();
  free_records_.pop_back();
  return borrowed;
}

void ErrorBuffer::give_back(int borrowed) {
  const std::lock_guard lock(mutex_);
  free_records_.push_back(borrowed);
  record_returned_.notify_one();
}

std::optional<Fault> ErrorBuffer::wait(cudaStream_t stream, int borrowed) {
  struct Loan {
    ErrorBuffer& buffer;
    int slot;
    ~Loan() { buffer.give_back(slot); }
  } const loan{*this, borrowed};
  const RelaxedCapture relaxed(device_);
  check(cudaStreamSynchronize(stream), "waiting for the stream (an earlier kernel may be the cause)");
  if (flags_[borrowed] == 0) return std::nullopt;
  return take(stream, borrowed, 1, borrowed).at(0);
}

int ErrorBuffer::lane_of(cudaStream_t stream) {
  const auto known = std::find(streams_.begin(), streams_.end(), stream);
  if (known != streams_.end()) return static_cast<int>(known - streams_.begin());
  if (streams_.size() == kStreamLanes)
    return static_cast<int>(reinterpret_cast<uintptr_t>(stream) % (kStreamLanes - 1));
  streams_.push_back(stream);
  return static_cast<int>(streams_.size()) - 1;
}

void ErrorBuffer::run_deferred(cudaStream_t stream, const Slot& slot, const Enqueue& enqueue) {
  const bool is_captured = slot.kind == Slot::kCaptured;
  const std::shared_lock launching(draining_);
  Sink sink{records_ + kBorrowedSlots + slot.number,
            device_flags_ + kDeferredFlag,
            slot.sequence_number,
            slot.context,
            0,
            is_captured,
            false};
  {
    const std::lock_guard lock(mutex_);
    sink.stream_lane = lane_of(stream);
    deferred_in_use_ = std::max<int>(deferred_in_use_, slot.number + 1);
  }
  const Launch launch = launch_on(stream, sink);
  if (!is_captured) return run_and_record(launch, enqueue);
  has_graphs_ = true;
  start(count_replay_kernel, launch, 1, 1, sink.record);
  enqueue(launch);
}

void ErrorBuffer::run_and_record(const Launch& launch, const Enqueue& enqueue) {
  try {
    enqueue(launch);
  } catch (...) {
    events_.record(launch.stream);  // an earlier kernel of this call may have started
    throw;
  }
  events_.record(launch.stream);
}

void ErrorBuffer::run_unawaited(cudaStream_t stream, const Enqueue& enqueue) {
  run_and_record(launch_on(stream, {}), enqueue);
}

void ErrorBuffer::wait_for_launches() {
  const RelaxedCapture relaxed(device_);
  events_.wait();
}

std::vector<Fault> ErrorBuffer::drain(cudaStream_t stream) {
  const RelaxedCapture relaxed(device_);  // for another thread's capture
  const auto wait = [&] {
    // A graph can be replayed at any time, on a stream that was never seen here.
    has_graphs_ ? check(cudaDeviceSynchronize(), "waiting for deferred checks") : events_.wait();
  };
  if (!is_flagged()) wait();
  if (!is_flagged()) return {};
  const std::unique_lock alone(draining_);
  wait();
  return take(stream, kBorrowedSlots, deferred_in_use_, kDeferredFlag);
}

// No launch of ours that can write these records is in flight, but another thread may replay a graph
// at any moment. So a record is cleared only once a fault has been read from it.
std::vector<Fault> ErrorBuffer::take(cudaStream_t stream, int first, int count, int flag) {
  const char* doing = "reading a fault";
  std::vector<Record> records(count);
  flags_[flag] = 0;
  check(cudaMemcpyAsync(records.data(), records_ + first, count * sizeof(Record), cudaMemcpyDeviceToHost, stream),
        doing);
  check(cudaStreamSynchronize(stream), doing);
  std::vector<Fault> faults;
  for (int i = 0; i < count; ++i) {
    if (const auto fault = fault_in(records[i])) {
      faults.push_back(*fault);
      check(cudaMemsetAsync(records_ + first + i, 0, sizeof(Record), stream), doing);
    } else if (records[i].owner != 0) {
      flags_[flag] = 1;  // claimed but not yet filled, and its flag may have been set before it was cleared
    }
  }
  check(cudaStreamSynchronize(stream), doing);  // the next launch may be on another stream
  return faults;
}

std::vector<int> ErrorBuffer::deferring_devices(bool only_flagged) {
  std::vector<int> devices;
  for (int device = 0; device < device_limit; ++device) {
    const ErrorBuffer* buffer = buffers[device];
    if (buffer && buffer->has_deferred() && (!only_flagged || buffer->is_flagged())) devices.push_back(device);
  }
  return devices;
}

}  // namespace safeops::cuda
