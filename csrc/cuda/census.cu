// One launch for each tensor that watch() looks at. A clean one writes nothing.
#include <array>

#include "cuda/census.cuh"
#include "cuda/primitives.cuh"

namespace safeops::cuda {
namespace {

constexpr int kLoadsInFlight = 4;

__device__ Census census_pool[kCensusSlots];

// Every lane of the warp must call this.
__device__ __forceinline__ void report(const KindTally& tally, const CensusJob& job, Census::Kind& kind) {
  if (!__any_sync(kWholeWarp, tally.count > 0)) return;
  Word count = tally.count;
  for (int distance = kLanes / 2; distance > 0; distance /= 2) count += from_lane(count, own_lane() ^ distance);
  if (own_lane() == 0) atomicAdd(&kind.count, count);
  tally.merge_into(kind, job, [](Word& word, Word value) {
    if (peek(&word) < value) atomicMax(&word, value);
  });
}

// The first `vectors` of 16 bytes are read whole, and the rest an element at a time.
__global__ __launch_bounds__(kThreads) void census_kernel(const __grid_constant__ CensusJob job, int64_t vectors,
                                                          Census* census) {
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  const int per_vector = sizeof(Bits) / job.element_size;
  uint64_t seen = 0;
  for (int64_t first = own_thread(); first < vectors; first += kLoadsInFlight * threads) {
    Bits loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t vector = first + i * threads;
      loaded[i] = load_whole<Bits>(job.data + (vector < vectors ? vector : first) * sizeof(Bits));
    }
#pragma unroll
    for (const Bits& bits : loaded) seen |= job.finite.marks(bits);
  }
  CensusTally tally;
  for (int64_t vector = own_thread(); job.finite.fails(seen) && vector < vectors; vector += threads) {
#pragma unroll 1
    for (int i = 0; i < per_vector; ++i) tally.look(job, vector * per_vector + i);
  }
  for (int64_t step = vectors * per_vector + own_thread(); step < job.elements; step += threads) tally.look(job, step);
  report(tally.nan, job, census->kinds[kNan]);
  report(tally.plus, job, census->kinds[kPlusInfinity]);
  report(tally.minus, job, census->kinds[kMinusInfinity]);
}

// That of the current device.
Census* pool_of(int device) {
  thread_local std::array<void*, kMaxDevices> pools{};
  void*& pool = pools.at(device);
  if (pool == nullptr) check(cudaGetSymbolAddress(&pool, census_pool), "finding the memory for watch()");
  return static_cast<Census*>(pool);
}

}  // namespace

void queue_census(const CensusJob& job, const Launch& launch, int device, int slot) {
  const bool has_vectors = job.is_dense && reinterpret_cast<uintptr_t>(job.data) % sizeof(Bits) == 0;
  const int64_t vectors = has_vectors ? job.elements * job.element_size / sizeof(Bits) : 0;
  start(census_kernel, launch, vectors > 0 ? vectors : job.elements, kLoadsInFlight, job, vectors,
        pool_of(device) + slot);
}

std::vector<Census> read_censuses(cudaStream_t stream, int device, int count) {
  const char* doing = "reading what watch() found";
  std::vector<Census> censuses(count);
  const size_t bytes = count * sizeof(Census);
  check(cudaMemcpyAsync(censuses.data(), pool_of(device), bytes, cudaMemcpyDeviceToHost, stream), doing);
  check(cudaMemsetAsync(pool_of(device), 0, bytes, stream), doing);
  check(cudaStreamSynchronize(stream), doing);
  return censuses;
}

}  // namespace safeops::cuda
