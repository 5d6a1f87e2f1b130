// Scatter with a maximum or a minimum, by compare-and-swap on words of 4 or 8 bytes.
//
// A destination only ever moves one way. So a thread first reads it, and a term that does not beat
// what it read needs no atomic at all, even if that was already out of date. Most terms do not.
#include "cuda/hot_row.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

template <class T>
inline constexpr bool kFillsAWord = std::is_arithmetic_v<T> && sizeof(T) >= 4;

// A unit is kCount contiguous elements, and one word. It cannot overflow: a result that is not
// finite was there before, or is a term, and that is reported. See Note [A hot row].
template <class T, int kCount>
__global__ __launch_bounds__(kThreads, 2) void atomic_extreme_kernel(const __grid_constant__ Walk walk,
                                                                     const __grid_constant__ HotSearch search,
                                                                     const bool is_max, const bool is_signed,
                                                                     const __grid_constant__ Sink sink) {
  using Terms = Pack<T, kCount>;
  using Cell = std::conditional_t<sizeof(Terms) == 4, unsigned, unsigned long long>;
  static_assert(sizeof(Terms) == sizeof(Cell));
  if (scan_faulted(sink)) return;

  const auto better = [&](Wide<T> a, Wide<T> b) { return extreme(a, b, is_max, is_signed); };
  const auto cell_at = [&](int64_t offset) { return reinterpret_cast<Cell*>(walk.table + offset); };
  // Returns whether the cell has to be tried again, with `seen` as it now is.
  const auto offer = [&](int64_t offset, const Terms& terms, Cell& seen) {
    auto merged = bit_cast<Terms>(seen);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      merged.values[i] = narrow<T>(better(widen(merged.values[i]), widen(terms.values[i])));
    const Cell expected = seen, wanted = bit_cast<Cell>(merged);
    if (wanted != expected) seen = atomicCAS(cell_at(offset), expected, wanted);
    return seen != expected;
  };

  HotTotal<T, kCount, decltype(better)> hot(walk, search, limit(Type<Wide<T>>{}, !is_max, is_signed), better);
  visit(walk, sink, [&](const Batch& batch) {
    Cell cells[kInFlight];
    bool is_pending[kInFlight];
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      is_pending[slot] = batch.is_selected[slot] && !hot.takes(batch.indices[slot]);
      cells[slot] = is_pending[slot] ? peek(cell_at(batch.table[slot])) : 0;
    }
    Terms terms[kInFlight];
    const uint64_t marks = load_batch(walk, batch, walk.dense, batch.dense, terms);
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (batch.is_selected[slot] && !is_pending[slot]) hot.absorb(terms[slot]);
    }
    // A swap fails only because another succeeded, so no thread waits for any other.
#pragma unroll 1
    for (bool is_any_pending = true; is_any_pending;) {
      is_any_pending = false;
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        is_pending[slot] = is_pending[slot] && offer(batch.table[slot], terms[slot], cells[slot]);
        is_any_pending |= is_pending[slot];
      }
    }
    return marks;
  });
  hot.flush(walk, search, [&](int64_t offset, const Terms& totals) {
    Cell seen = peek(cell_at(offset));
    while (offer(offset, totals, seen)) continue;
  });
}

template <class T, int kCount>
void start_extremes(const Job& job, const Launch& launch) {
  const auto [walk, search] = HotWalk::over(fold(job.problem, kCount), launch);
  start_blocks(atomic_extreme_kernel<T, kCount>, launch, walk.blocks, walk, search, job.action == Action::kMax,
               job.reduction.is_signed, launch.sink);
}

}  // namespace

bool has_atomic_extreme(const Job& job) {
  bool has = false;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    // A lone 16-bit swap would touch its neighbour, which may lie outside the tensor.
    has = kFillsAWord<T> || (kIsFloat16<T> && splits_into(job.problem, 8));
  });
  return has && !job.reduction.is_scaled;
}

void keep_extremes_atomically(const Job& job, const Launch& launch) {
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (kIsFloat16<T> || std::is_same_v<T, float>) {
      if (splits_into(job.problem, 8)) return start_extremes<T, 8 / sizeof(T)>(job, launch);
    }
    if constexpr (kFillsAWord<T>) start_extremes<T, 1>(job, launch);
  });
}

}  // namespace safeops::cuda
