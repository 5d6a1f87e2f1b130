// Scatter with a sum, by atomics in the storage dtype, as in stock.
#include "cuda/hot_row.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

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

// A unit is kCount contiguous elements. See Note [A hot row].
template <class T, int kCount>
__global__ __launch_bounds__(kThreads, 2) void atomic_add_kernel(const __grid_constant__ Walk walk,
                                                                 const __grid_constant__ HotSearch search,
                                                                 const __grid_constant__ Reduction reduction,
                                                                 const MagnitudeTest huge,
                                                                 const __grid_constant__ Sink sink) {
  if (scan_faulted(sink)) return;
  const auto is_huge = [&](const Pack<T, kCount>& addends) { return kHoldsFloats<T> && huge.rejects(addends); };
  const auto scale = [&](Pack<T, kCount>& addends) {
    if (!reduction.is_scaled) return;
#pragma unroll
    for (T& addend : addends.values) addend = narrow<T>(reduction.term(addend));
  };
  const auto sum = [](Wide<T> a, Wide<T> b) { return add(a, b); };
  // Adding -0 changes nothing, not even the sign of a zero.
  HotTotal<T, kCount, decltype(sum)> hot(walk, search, multiply(static_cast<Wide<T>>(-1), Wide<T>{}), sum);
  visit(walk, sink, [&](const Batch& batch) {
    Pack<T, kCount> packs[kInFlight];
    const uint64_t seen = load_batch(walk, batch, walk.dense, batch.dense, packs);
    unsigned huge_slots = 0;
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (!batch.is_selected[slot]) continue;
      Pack<T, kCount>& addends = packs[slot];
      scale(addends);
      if (is_huge(addends)) {  // in the hot row too: in a register, nobody would see it overflow
        huge_slots |= 1 << slot;
      } else if (hot.takes(batch.indices[slot])) {
        hot.absorb(addends);
      } else {
        add_pack(walk.table + batch.table[slot], addends);
      }
    }
    // Apart, rolled up and read again, or the rare path would set the kernel's registers and size.
#pragma unroll 1
    for (int slot = 0; huge_slots >> slot != 0; ++slot) {
      if ((huge_slots >> slot & 1) == 0) continue;
      const Offsets offsets = walk.locate(batch.units[0] + slot * walk.threads);
      const int64_t index = walk.rule.resolve(walk.index.at(offsets.index));
      auto addends = load_whole<Pack<T, kCount>>(walk.dense + offsets.dense);
      scale(addends);
      if (walk.rule.selects(index))
        add_huge(walk, reduction, sink, offsets.table + index * walk.indexed_stride, addends);
    }
    return seen;
  });
  hot.flush(walk, search, [&](int64_t offset, const Pack<T, kCount>& totals) {
    is_huge(totals) ? add_huge(walk, reduction, sink, offset, totals) : add_pack(walk.table + offset, totals);
  });
}

template <class T, int kCount>
void start_adding(const Job& job, const Launch& launch) {
  const auto [walk, search] = HotWalk::over(fold(job.problem, kCount), launch);
  const MagnitudeTest huge = walk.finite.enabled() ? huge_addend_test(job.dtype) : MagnitudeTest{};
  start_blocks(atomic_add_kernel<T, kCount>, launch, walk.blocks, walk, search, job.reduction, huge, launch.sink);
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
