// Scatter with a sum, by atomics in the storage dtype, as in stock.
#include "cuda/kernels.cuh"
#include "cuda/walk.cuh"

namespace safeops::cuda {
namespace {

template <class T>
inline constexpr bool kIsFloat16 = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;
template <class T>
inline constexpr bool kHasAtomicAdd = kIsFloat16<T> || (std::is_arithmetic_v<T> && sizeof(T) >= 4);

// Only a huge addend can overflow a finite value. It takes an atomic that returns what was there,
// so exactly one thread sees each element leave the finite range, and no second pass is needed.
template <class T, int kCount>
__device__ __forceinline__ void add_huge(const Problem& problem, const Reduction& reduction, const Sink& sink,
                                         int64_t offset, Pack<T, kCount> addends) {
  Pack<T, kCount> before, after;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    before.values[i] = fetch_add(problem.table + offset + i * sizeof(T), addends.values[i]);
    after.values[i] = narrow<T>(add(widen(before.values[i]), widen(addends.values[i])));
  }
  if (problem.finite.rejects(after)) {
    report_overflows(problem, reduction.order, sink, offset, bits_of(before), bits_of(after), kCount);
  }
}

// A unit is kCount contiguous elements.
template <class T, int kCount>
__global__ __launch_bounds__(kThreads, 2) void atomic_add_kernel(const __grid_constant__ Problem problem,
                                                                 const __grid_constant__ Reduction reduction,
                                                                 const MagnitudeTest huge,
                                                                 const __grid_constant__ Sink sink) {
  if (scan_faulted(sink)) return;
  walk(problem, sink, [&](const Batch& batch) {
    Pack<T, kCount> packs[kInFlight];
    const uint64_t seen = load_batch(problem, batch, problem.dense, batch.dense, packs);
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (!batch.is_selected[slot]) continue;
      Pack<T, kCount>& addends = packs[slot];
      if (reduction.is_scaled) {
#pragma unroll
        for (T& addend : addends.values) addend = narrow<T>(reduction.term(addend));
      }
      if (!std::is_integral_v<T> && huge.rejects(addends)) {
        add_huge(problem, reduction, sink, batch.table[slot], addends);
      } else {
        add_pack(problem.table + batch.table[slot], addends);
      }
    }
    return seen;
  });
}

template <class T, int kCount>
void start_adding(const Job& job, const Launch& launch) {
  const Problem folded = fold(job.problem, kCount);
  const MagnitudeTest huge = folded.finite.enabled() ? huge_addend_test(job.dtype) : MagnitudeTest{};
  start(atomic_add_kernel<T, kCount>, launch, folded.units, kInFlight, folded, job.reduction, huge, launch.sink);
}

}  // namespace

bool has_atomic_add(Dtype dtype) {
  bool has = false;
  with_number(dtype, [&](auto number) { has = kHasAtomicAdd<typename decltype(number)::type>; });
  return has;
}

void add_atomically(const Job& job, const Launch& launch) {
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    // A unit is as wide as one atomic, no wider: a warp's atomics then fall in the fewest sectors.
    if constexpr (kIsFloat16<T> || std::is_same_v<T, float>) {
      if (launch.has_vector_atomics && splits_into(job.problem, 16))
        return start_adding<T, 16 / sizeof(T)>(job, launch);
    }
    if constexpr (kIsFloat16<T>) {
      if (splits_into(job.problem, 4)) return start_adding<T, 2>(job, launch);
    }
    if constexpr (kHasAtomicAdd<T>) start_adding<T, 1>(job, launch);
  });
}

}  // namespace safeops::cuda
