// Scatter with a sum, by atomics in the storage dtype, as in stock.
#include "cuda/combiner.cuh"
#include "cuda/hot_row.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

template <class T>
inline constexpr bool kHasAtomicAdd = kIsFloat16<T> || sizeof(T) == 4 || sizeof(T) == 8;

// The offsets in the table whose whole 4-byte word belongs to it. Only there can a lone 16-bit float use add_pack.
struct WholeWords {
  int64_t first;
  uint64_t bytes;

  static WholeWords of(const Problem& problem) {
    int64_t elements = problem.rule.size;
    for (int axis = 0; axis < problem.rank; ++axis) {
      if (problem.axes[axis].stride.table != 0) elements *= problem.axes[axis].size;
    }
    const KeySpace space = key_space(problem);
    if (space.bytes_per_key != 2 || space.count != elements) return {};  // what lies in a gap could be anything
    const int64_t first = reinterpret_cast<uintptr_t>(problem.table) % 4;
    return {first, static_cast<uint64_t>(2 * elements - first) / 4 * 4};
  }

  __device__ __forceinline__ bool hold(int64_t offset) const { return static_cast<uint64_t>(offset - first) < bytes; }
};

// Only a huge addend can overflow a finite value. It takes an atomic that returns what was there,
// so exactly one thread sees each element leave the finite range, and no second pass is needed.
// That atomic also leaves the neighbour of a 16-bit float exactly as it is.
template <class T, int kCount>
__device__ __forceinline__ void add_and_look(const Problem& problem, const Reduction& reduction, const Sink& sink,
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
__global__ __launch_bounds__(kThreads, 2) void atomic_add_kernel(const __grid_constant__ Iterator iter,
                                                                 const __grid_constant__ HotSearch search,
                                                                 const __grid_constant__ Reduction reduction,
                                                                 const MagnitudeTest huge, const WholeWords words,
                                                                 const __grid_constant__ Sink sink) {
  if (scan_faulted(sink)) return;
  const auto is_rare = [&](int64_t offset, const Pack<T, kCount>& addends) {
    return (kHoldsFloats<T> && huge.rejects(addends)) || (sizeof(addends) == 2 && !words.hold(offset));
  };
  HotTotal<T, kCount, Combiner<T, Combining::kSum>> hot(iter, search, {reduction});
  visit(iter, sink, [&](const Batch& batch) {
    Pack<T, kCount> packs[kInFlight];
    const uint64_t seen = load_batch(iter, batch, iter.dense, batch.dense, packs);
    unsigned rare_slots = 0;
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (!batch.is_selected[slot]) continue;
      Pack<T, kCount>& addends = packs[slot];
      scale(reduction, addends);
      // A huge addend of the hot row is rare too: a register may overflow where the table, of the other sign, would
      // not.
      if (hot.takes(batch.indices[slot]) && !(kHoldsFloats<T> && huge.rejects(addends))) {
        hot.absorb(addends);
      } else if (is_rare(batch.table[slot], addends)) {
        rare_slots |= 1 << slot;
      } else {
        add_pack(iter.table + batch.table[slot], addends);
      }
    }
    // Apart, rolled up and read again, or the rare path would set the kernel's registers and size.
#pragma unroll 1
    for (int slot = 0; rare_slots >> slot != 0; ++slot) {
      if ((rare_slots >> slot & 1) == 0) continue;
      const Offsets offsets = iter.locate(batch.units[0] + slot * iter.threads);
      const int64_t index = iter.rule.resolve(iter.index.at(offsets.index));
      auto addends = load_whole<Pack<T, kCount>>(iter.dense + offsets.dense);
      scale(reduction, addends);
      if (iter.rule.selects(index))
        add_and_look(iter, reduction, sink, offsets.table + index * iter.indexed_stride, addends);
    }
    return seen;
  });
  hot.flush(iter, search, [&](int64_t offset, const Pack<Wide<T>, kCount>& wide) {
    Pack<T, kCount> totals;
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals.values[i] = narrow<T>(wide.values[i]);
    is_rare(offset, totals) ? add_and_look(iter, reduction, sink, offset, totals)
                            : add_pack(iter.table + offset, totals);
  });
}

template <class T, int kCount>
void start_adding(const Job& job, const Launch& launch) {
  const auto [iter, search] = HotRowIterator::over(vectorize(job.problem, kCount), launch);
  const MagnitudeTest huge = iter.finite.enabled() ? huge_addend_test(job.dtype) : MagnitudeTest{};
  const WholeWords words = sizeof(T) * kCount == 2 ? WholeWords::of(job.problem) : WholeWords{};
  start_blocks(atomic_add_kernel<T, kCount>, launch, iter.blocks, iter, search, job.reduction, huge, words,
               launch.sink);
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
