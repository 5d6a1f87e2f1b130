// The CUDA runtime calls that safeops makes, as strict as a real device about misuse.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "simulator.h"

using Work = std::function<void(CUstream_st&)>;

struct CUstream_st {
  // A store to mapped memory, and how much of the stream's work a wait must cover to be sure of seeing it.
  struct Store {
    unsigned* address;
    unsigned value;
    uint64_t work;
  };

  int device;
  unsigned long long id;
  std::deque<Work> queued = {};
  uint64_t work_done = 0;
  std::deque<Store> unpublished = {};
  std::optional<std::vector<Work>> captured = {};
};

struct CUevent_st {
  int device;
  std::optional<unsigned long long> stream_id = {};
  uint64_t work = 0;  // of that stream, before the event
};

namespace sim {
namespace {

constexpr size_t kPage = 4096;

// Unreadable except to its own device's kernels and to copies, and fenced by unreadable pages.
struct Allocation {
  char* data;
  size_t bytes;
  int device;

  size_t mapped_bytes() const { return (bytes + kPage - 1) / kPage * kPage; }
};

// Kernels write their own view, and the host's catches up later.
struct MappedMemory {
  std::vector<unsigned> host, device;
};

std::recursive_mutex mutex;
// The first ones have handles. The rest have been destroyed, and finish the work that they had.
std::deque<CUstream_st> streams = [] {
  std::deque<CUstream_st> live;
  while (live.size() < kDevices * kStreamsPerDevice) {
    live.push_back({static_cast<int>(live.size() / kStreamsPerDevice), live.size()});
  }
  return live;
}();
std::deque<CUevent_st> events;
std::vector<Allocation> allocations;
std::deque<MappedMemory> mapped;
std::map<std::pair<const void*, int>, void*> symbols;
std::map<std::string, int64_t> counts;
std::vector<std::vector<Work>> graphs;
bool is_held = false;
bool skips_next_launch = false;
int launches_until_failure = -1;
std::function<void()> next_copy_hook;
int signal_in_next_wait = 0;
int driver_version = CUDART_VERSION;
cudaError_t load_status = cudaSuccess;
std::string kernel_failure;  // sticky, as on a device
thread_local std::string last_message;
thread_local int current_device = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

std::unique_lock<std::recursive_mutex> enter(const char* function) {
  std::unique_lock lock(mutex);
  ++counts[function];
  return lock;
}

std::unique_lock<std::recursive_mutex> enter_wait(const char* function) {
  auto lock = enter(function);
  if (signal_in_next_wait) std::raise(std::exchange(signal_in_next_wait, 0));
  return lock;
}

cudaError_t error(const std::string& message) {
  last_message = message;
  return cudaErrorUnknown;
}

cudaError_t device_status() { return kernel_failure.empty() ? cudaSuccess : error(kernel_failure); }

const char* stream_misuse(cudaStream_t stream) {
  if (stream == nullptr) return "work on stream 0, not on the current stream";
  return stream->device == current_device ? nullptr : "the stream belongs to another device";
}

bool is_any_stream_capturing() {
  return std::any_of(streams.begin(), streams.end(), [](auto& s) { return s.captured.has_value(); });
}

// Every capture is in the global mode, which is torch's default, and so binds every thread and device.
bool is_barred_by_a_capture() { return is_any_stream_capturing() && capture_mode != cudaStreamCaptureModeRelaxed; }

void with_memory_of(int device, const std::function<void()>& body) {
  const auto protect = [&](int access) {
    for (const Allocation& allocation : allocations) {
      if (allocation.device == device) mprotect(allocation.data, allocation.mapped_bytes(), access);
    }
  };
  protect(PROT_READ | PROT_WRITE);
  body();
  protect(PROT_NONE);
}

bool run_next(CUstream_st& stream) {
  if (stream.queued.empty()) return false;
  const Work work = std::move(stream.queued.front());
  stream.queued.pop_front();
  ++stream.work_done;
  with_memory_of(stream.device, [&] { work(stream); });
  return true;
}

void finish(CUstream_st& stream, uint64_t work = UINT64_MAX) {
  while (stream.work_done < work && run_next(stream)) continue;
  for (auto& stores = stream.unpublished; !stores.empty() && stores.front().work <= work; stores.pop_front()) {
    *stores.front().address = stores.front().value;
  }
}

// The streams take turns, last first, so that launch order across streams means nothing.
void finish_device(int device) {
  for (bool is_busy = true; std::exchange(is_busy, false);) {
    for (auto each = streams.rbegin(); each != streams.rend(); ++each)
      is_busy |= each->device == device && run_next(*each);
  }
  for (CUstream_st& stream : streams) {
    if (stream.device == device) finish(stream);
  }
}

cudaError_t submit(cudaStream_t stream, Work work, bool may_run_now) {
  if (const char* misuse = stream_misuse(stream)) return error(misuse);
  if (stream->captured) {
    stream->captured->push_back(std::move(work));
    return cudaSuccess;
  }
  stream->queued.push_back(std::move(work));
  while (may_run_now && !is_held && run_next(*stream)) continue;
  return device_status();
}

}  // namespace

cudaStream_t stream(int device, int number) { return &streams[device * kStreamsPerDevice + number]; }

void replace_stream(int device, int number) {
  const std::lock_guard lock(mutex);
  streams.push_back(std::exchange(*stream(device, number), {device, streams.size()}));
}

void skip_next_launch() { skips_next_launch = true; }

void after_next_copy(std::function<void()> hook) { next_copy_hook = std::move(hook); }

bool is_mapped_host_memory(const void* address) {
  return std::any_of(mapped.begin(), mapped.end(), [&](const MappedMemory& memory) {
    return address >= memory.device.data() && address < memory.device.data() + memory.device.size();
  });
}

cudaError_t enqueue_kernel(const cudaLaunchConfig_t& config, size_t parameter_bytes, std::function<void()> kernel) {
  const auto lock = enter("cudaLaunchKernelEx");
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (grid.y * grid.z * block.y * block.z != 1) return error("the simulator models one-dimensional launches only");
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > 1024 || parameter_bytes > 4096) {
    return error("invalid launch configuration");
  }
  if (launches_until_failure >= 0 && launches_until_failure-- == 0) return error("planted launch failure");
  if (std::exchange(skips_next_launch, false)) return cudaSuccess;
  const auto run = [=](CUstream_st& stream) {
    if (kernel_failure.empty()) kernel_failure = run_grid(grid.x, block.x, kernel);
    for (MappedMemory& memory : mapped) {
      for (size_t word = 0; word < memory.device.size(); ++word) {
        if (memory.device[word])
          stream.unpublished.push_back({&memory.host[word], std::exchange(memory.device[word], 0), stream.work_done});
      }
    }
  };
  return submit(config.stream, run, true);
}

cudaError_t symbol_address(void** address, const void* symbol, size_t bytes) {
  const auto lock = enter("cudaGetSymbolAddress");
  if (load_status != cudaSuccess) return load_status;
  void*& copy = symbols[{symbol, current_device}];
  if (copy == nullptr) {
    cudaMalloc(&copy, bytes);
    with_memory_of(current_device, [&] { std::memcpy(copy, symbol, bytes); });
  }
  *address = copy;
  return cudaSuccess;
}

}  // namespace sim

using namespace sim;

const char* cudaGetErrorString(cudaError_t) { return last_message.c_str(); }
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return error("no such device");
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = 1; break;  // so that small inputs already make the grid stride
    case cudaDevAttrComputeCapabilityMajor: *value = 8 + device; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    default: return error("the simulator does not model this attribute");
  }
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  const auto lock = enter("cudaMalloc");
  Allocation allocation{nullptr, bytes, current_device};
  void* pages = mmap(nullptr, allocation.mapped_bytes() + 2 * kPage, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return error("out of memory");
  *address = allocation.data = static_cast<char*>(pages) + kPage;
  ASAN_POISON_MEMORY_REGION(allocation.data + bytes, allocation.mapped_bytes() - bytes);
  allocations.push_back(allocation);
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
  const auto lock = enter("cudaFree");
  const auto found = std::find_if(allocations.begin(), allocations.end(), [&](auto& a) { return a.data == address; });
  if (found == allocations.end()) return error("not a device allocation");
  finish_device(found->device);
  ASAN_UNPOISON_MEMORY_REGION(found->data + found->bytes, found->mapped_bytes() - found->bytes);
  munmap(found->data - kPage, found->mapped_bytes() + 2 * kPage);
  allocations.erase(found);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned flags) {
  const auto lock = enter("cudaHostAlloc");
  if (!(flags & cudaHostAllocMapped)) return error("the simulator models mapped host memory only");
  if (is_barred_by_a_capture()) return error("allocation during a capture");
  const size_t words = (bytes + 3) / 4;
  *address =
      mapped.emplace_back(MappedMemory{std::vector<unsigned>(words, ~0u), std::vector<unsigned>(words)}).host.data();
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** device, void* host, unsigned) {
  const auto lock = enter("cudaHostGetDevicePointer");
  const auto found = std::find_if(mapped.begin(), mapped.end(), [&](auto& m) { return m.host.data() == host; });
  if (found == mapped.end()) return error("not mapped memory");
  *device = found->device.data();
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  const auto lock = enter("cudaMemcpyAsync");
  const cudaError_t status = submit(stream, [=](CUstream_st&) { std::memcpy(to, from, bytes); }, false);
  if (next_copy_hook) {
    finish(*stream);
    std::exchange(next_copy_hook, nullptr)();
  }
  return status;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  const auto lock = enter("cudaMemsetAsync");
  return submit(stream, [=](CUstream_st&) { std::memset(to, value, bytes); }, false);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto lock = enter_wait("cudaStreamSynchronize");
  if (const char* misuse = stream_misuse(stream)) return error(misuse);
  if (stream->captured || is_barred_by_a_capture()) return error("wait during a capture");
  finish(*stream);
  return device_status();
}

cudaError_t cudaDeviceSynchronize() {
  const auto lock = enter_wait("cudaDeviceSynchronize");
  if (is_any_stream_capturing()) return error("wait during a capture");
  finish_device(current_device);
  return device_status();
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  const auto lock = enter("cudaStreamGetId");
  if (const char* misuse = stream_misuse(stream)) return error(misuse);
  if (stream->captured) fail("asking for the id of a capturing stream");
  *id = stream->id;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  const auto lock = enter("cudaEventCreateWithFlags");
  if (flags != cudaEventDisableTiming) fail("the simulator models events without timing only");
  *event = &events.emplace_back(CUevent_st{current_device});
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = enter("cudaEventRecord");
  if (const char* misuse = stream_misuse(stream)) return error(misuse);
  if (event->device != stream->device) fail("the event belongs to another device");
  if (stream->captured) fail("the simulator does not model captured events");
  event->stream_id = stream->id;
  event->work = stream->work_done + stream->queued.size();
  return device_status();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto lock = enter_wait("cudaEventSynchronize");
  if (is_barred_by_a_capture()) return error("wait during a capture");
  for (CUstream_st& stream : streams) {
    if (stream.id == event->stream_id) finish(stream, event->work);
  }
  return device_status();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const auto lock = enter("cudaStreamIsCapturing");
  if (const char* misuse = stream_misuse(stream)) return error(misuse);
  *status = stream->captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  // Within one major release, a runtime works on an older driver.
  if (driver_version / 1000 < CUDART_VERSION / 1000) return cudaErrorInsufficientDriver;
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

// Sets the driver's CUDA version, and the cudaError_t with which the kernels fail to load.
extern "C" __attribute__((visibility("default"))) void sim_install_driver(int version, int status) {
  driver_version = version;
  load_status = static_cast<cudaError_t>(status);
}

void sim_hold(bool holds) { is_held = holds; }
void sim_fail_launch_after(int launches) { launches_until_failure = launches; }
void sim_signal_in_next_wait(int signal) { signal_in_next_wait = signal; }

void sim_progress() {
  const std::lock_guard lock(mutex);
  for (int device = 0; device < kDevices; ++device) finish_device(device);
}

int64_t sim_count(const char* function) {
  const std::lock_guard lock(mutex);
  return counts[function];
}

void sim_begin_capture(int device, int number) {
  const std::lock_guard lock(mutex);
  stream(device, number)->captured.emplace();
}

int sim_end_capture(int device, int number) {
  const std::lock_guard lock(mutex);
  graphs.push_back(*std::exchange(stream(device, number)->captured, std::nullopt));
  return static_cast<int>(graphs.size()) - 1;
}

void sim_replay(int graph, int device, int number) {
  const std::lock_guard lock(mutex);
  const int previous = std::exchange(current_device, device);
  for (const Work& work : graphs.at(graph)) submit(stream(device, number), work, true);
  current_device = previous;
}
