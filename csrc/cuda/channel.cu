#include <pthread.h>

#include <array>
#include <numeric>

#include "cuda/channel.cuh"
#include "cuda/support.h"

namespace safeops::cuda {
namespace {

// Static, so that it needs no cudaMalloc. Under lazy loading it still takes its room at the first call.
__device__ Record record_pool[kWaitingRecords + kDeferredRecords];

__global__ void count_replay_kernel(Record* record) {
  if (threadIdx.x == 0) atomicAdd(&record->replays, Word{1});
}

constexpr int kMaxDevices = 128;
// Never freed: at exit the CUDA runtime may be gone before a destructor runs.
std::array<std::atomic<Channel*>, kMaxDevices> channels{};
std::atomic<int> device_limit{0};

void check_opening(cudaError_t status, int device) {
  if (const std::string advice = mismatch_advice(status, device); !advice.empty()) {
    cudaGetLastError();  // or the next, unrelated call would report it again
    throw std::runtime_error("safeops: " + advice + ". `safeops info` describes the build and this machine");
  }
  check(status,
        "opening the fault channel (inside a CUDA graph capture, first warm up with one safeops call on this device)");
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
  for (int rank = 0; rank < kOffences; ++rank) {
    const auto offence = static_cast<Offence>(rank);
    if (record.tallies[offence].count == 0) continue;
    return Fault{offence, record.tallies[offence].unpack(), record.ticket, record.context, record.repeats};
  }
  return std::nullopt;
}

}  // namespace

class Channel::Loan {
 public:
  explicit Loan(Channel& channel) : channel_(channel) {
    std::unique_lock lock(channel.mutex_);
    channel.record_returned_.wait(lock, [&] { return !channel.free_records_.empty(); });
    record = channel.free_records_.back();
    channel.free_records_.pop_back();
  }
  ~Loan() {
    const std::lock_guard lock(channel_.mutex_);
    channel_.free_records_.push_back(record);
    channel_.record_returned_.notify_one();
  }

  int record;

 private:
  Channel& channel_;
};

Channel::Channel(int device) : device_(device), free_records_(kWaitingRecords) {
  const RelaxedCapture relaxed(device);
  int current = -1;
  check_opening(cudaGetDevice(&current), device);
  if (current != device) check_opening(cudaErrorInvalidDevice, device);
  check_opening(cudaDeviceGetAttribute(&multiprocessors_, cudaDevAttrMultiProcessorCount, device), device);
  check_opening(cudaDeviceGetAttribute(&architecture_, cudaDevAttrComputeCapabilityMajor, device), device);

  void *records = nullptr, *bells = nullptr, *device_bells = nullptr;
  constexpr size_t kBellBytes = (kDeferredBell + 1) * sizeof(unsigned);
  check_opening(cudaGetSymbolAddress(&records, record_pool), device);
  check_opening(cudaHostAlloc(&bells, kBellBytes, cudaHostAllocMapped | cudaHostAllocPortable), device);
  std::memset(bells, 0, kBellBytes);
  check_opening(cudaHostGetDevicePointer(&device_bells, bells, 0), device);
  records_ = static_cast<Record*>(records);
  bells_ = static_cast<unsigned*>(bells);
  device_bells_ = static_cast<unsigned*>(device_bells);
  std::iota(free_records_.begin(), free_records_.end(), 0);
}

Channel& Channel::of(int device) {
  std::atomic<Channel*>& slot = channels.at(device);
  if (slot == nullptr) {
    static std::mutex opening;
    const std::lock_guard lock(opening);
    // A forked child has neither the CUDA context nor the pinned bells, so it must never poll them.
    [[maybe_unused]] static const int on_fork = pthread_atfork(nullptr, nullptr, [] { device_limit = 0; });
    if (slot == nullptr) slot = new Channel(device);
    device_limit = std::max<int>(device_limit, device + 1);
  }
  return *slot;
}

Launch Channel::launch_on(cudaStream_t stream, const Sink& sink) const {
  return {stream, multiprocessors_, architecture_ >= 9, sink};
}

void Channel::run_unchecked(cudaStream_t stream, const Enqueue& enqueue) const { enqueue(launch_on(stream, {})); }

std::optional<Fault> Channel::run_and_wait(cudaStream_t stream, const Enqueue& enqueue) {
  const Loan loan(*this);
  try {
    enqueue(
        launch_on(stream, {records_ + loan.record, device_bells_ + loan.record, next_ticket(), 0, 0, false, false}));
  } catch (...) {
    settle(stream, loan.record);  // an earlier kernel of this call must not leave its fault to the next
    throw;
  }
  return settle(stream, loan.record);
}

std::optional<Fault> Channel::settle(cudaStream_t stream, int record) {
  const RelaxedCapture relaxed(device_);
  check(cudaStreamSynchronize(stream), "waiting for the stream (an earlier kernel may be the cause)");
  if (bells_[record] == 0) return std::nullopt;
  return take(stream, record, 1, record).at(0);
}

int Channel::lane_of(cudaStream_t stream) {
  const auto known = std::find(streams_.begin(), streams_.end(), stream);
  if (known != streams_.end()) return static_cast<int>(known - streams_.begin());
  if (streams_.size() == kStreamLanes)
    return static_cast<int>(reinterpret_cast<uintptr_t>(stream) % (kStreamLanes - 1));
  streams_.push_back(stream);
  return static_cast<int>(streams_.size()) - 1;
}

void Channel::run_deferred(cudaStream_t stream, const Route& route, const Enqueue& enqueue) {
  if (route.record < 0 || route.record >= kDeferredRecords) throw std::runtime_error("safeops: no such fault record");
  const std::shared_lock launching(draining_);
  Sink sink{records_ + kWaitingRecords + route.record,
            device_bells_ + kDeferredBell,
            next_ticket(),
            route.context,
            0,
            route.is_captured,
            false};
  {
    const std::lock_guard lock(mutex_);
    sink.stream_lane = lane_of(stream);
    deferred_in_use_ = std::max<int>(deferred_in_use_, route.record + 1);
  }
  const Launch launch = launch_on(stream, sink);
  if (route.is_captured) start(count_replay_kernel, launch, 1, 1, sink.record);
  enqueue(launch);
}

std::vector<Fault> Channel::drain(cudaStream_t stream) {
  const RelaxedCapture relaxed(device_);  // for a capture on another device
  // The whole device, because a graph can be replayed on a stream that was never seen here.
  const auto wait = [] { check(cudaDeviceSynchronize(), "waiting for deferred checks"); };
  if (!has_rung()) wait();
  if (!has_rung()) return {};
  const std::unique_lock alone(draining_);
  wait();
  return take(stream, kWaitingRecords, deferred_in_use_, kDeferredBell);
}

// No launch of ours that can write these records is in flight, but another thread may replay a graph
// at any moment. So a record is cleared only once a fault has been read from it.
std::vector<Fault> Channel::take(cudaStream_t stream, int first, int count, int bell) {
  const char* doing = "reading a fault";
  std::vector<Record> records(count);
  bells_[bell] = 0;
  check(cudaMemcpyAsync(records.data(), records_ + first, count * sizeof(Record), cudaMemcpyDeviceToHost, stream),
        doing);
  check(cudaStreamSynchronize(stream), doing);
  std::vector<Fault> faults;
  for (int i = 0; i < count; ++i) {
    if (const auto fault = fault_in(records[i])) {
      faults.push_back(*fault);
      check(cudaMemsetAsync(records_ + first + i, 0, sizeof(Record), stream), doing);
    } else if (records[i].owner != 0) {
      bells_[bell] = 1;  // claimed but not yet filled, and its bell may have rung before it was cleared
    }
  }
  check(cudaStreamSynchronize(stream), doing);  // the next launch may be on another stream
  return faults;
}

void open_channel(int device) { Channel::of(device); }

std::vector<int> deferring_devices(bool only_rung) {
  std::vector<int> devices;
  for (int device = 0; device < device_limit; ++device) {
    const Channel* channel = channels[device];
    if (channel && channel->has_deferred() && (!only_rung || channel->has_rung())) devices.push_back(device);
  }
  return devices;
}

std::vector<Fault> drain(const Queue& queue) {
  return Channel::of(queue.device).drain(static_cast<cudaStream_t>(queue.stream));
}

}  // namespace safeops::cuda
