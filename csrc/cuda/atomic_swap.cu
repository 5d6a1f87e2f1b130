// Scatter with a reduction that has no atomic of its own, by compare-and-swap on words of 4 or 8 bytes.
//
// A thread first reads its destination, and a term that would not change what it read needs no atomic
// at all: it counts as combined at the moment of that read. Most terms of a maximum are like that.
#include "cuda/combiner.cuh"
#include "cuda/hot_row.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

// The aligned word that holds a Value. A swap puts back the rest of it exactly as it is at that moment.
template <class Value>
struct Cell {
  using Word = std::conditional_t<sizeof(Value) <= 4, unsigned, unsigned long long>;
  static constexpr Word kMask = ~Word{0} >> 8 * (sizeof(Word) - sizeof(Value));

  char* address;

  __device__ __forceinline__ unsigned lead() const {
    return sizeof(Value) < sizeof(Word) ? reinterpret_cast<uintptr_t>(address) % sizeof(Word) : 0;
  }
  __device__ __forceinline__ Word* word() const { return reinterpret_cast<Word*>(address - lead()); }
  __device__ __forceinline__ Value in(Word seen) const { return bit_cast<Value>(seen >> 8 * lead()); }
  __device__ __forceinline__ Word replaced(Word seen, const Value& value) const {
    return (seen & ~(kMask << 8 * lead())) | static_cast<Word>(bits_of(value).low) << 8 * lead();
  }
};

// A unit is kCount contiguous elements, in one word. See Note [A hot row].
template <class T, int kCount, Combining kHow>
__global__ __launch_bounds__(kThreads, 2) void atomic_swap_kernel(const __grid_constant__ Iterator iter,
                                                                  const __grid_constant__ HotSearch search,
                                                                  const __grid_constant__ Reduction reduction,
                                                                  const __grid_constant__ Sink sink) {
  using Terms = Pack<T, kCount>;
  using Word = typename Cell<Terms>::Word;
  // An extreme that is not finite was there before, or is a term, and that is reported.
  constexpr bool kMayOverflow = kHoldsFloats<T> && kHow != Combining::kExtreme;
  if (scan_faulted(sink)) return;

  const Combiner<T, kHow> combine{reduction};
  const auto cell_at = [&](int64_t offset) { return Cell<Terms>{iter.table + offset}; };
  const auto merged = [&](Terms values, const auto& terms) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values.values[i] = narrow<T>(combine(widen(values.values[i]), widen(terms.values[i])));
    }
    return values;
  };
  // Returns whether the cell has to be tried again. Either way `seen` is then what it held.
  const auto offer = [&](int64_t offset, const auto& terms, Word& seen) {
    const auto cell = cell_at(offset);
    const Word expected = seen, wanted = cell.replaced(seen, merged(cell.in(seen), terms));
    if (wanted != expected) seen = atomicCAS(cell.word(), expected, wanted);
    return seen != expected;
  };
  // Only the thread whose swap took an element out of the finite range finds anything to report.
  const auto look_for_overflows = [&](int64_t offset, const auto& terms, Word replaced) {
    const Terms before = cell_at(offset).in(replaced), after = merged(before, terms);
    if (iter.finite.rejects(after)) {
      report_overflows(iter, reduction.order, sink, offset, bits_of(before), bits_of(after), kCount);
    }
  };

  HotTotal<T, kCount, Combiner<T, kHow>> hot(iter, search, combine);
  visit(iter, sink, [&](const Batch& batch) {
    Word cells[kInFlight];
    bool is_pending[kInFlight];
    unsigned swapped_slots = 0;
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      is_pending[slot] = batch.is_selected[slot] && !hot.takes(batch.indices[slot]);
      cells[slot] = is_pending[slot] ? peek(cell_at(batch.table[slot]).word()) : 0;
      swapped_slots |= is_pending[slot] << slot;
    }
    Terms terms[kInFlight];
    const uint64_t marks = load_batch(iter, batch, iter.dense, batch.dense, terms);
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if constexpr (kHow == Combining::kAny) scale(reduction, terms[slot]);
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
    // Rolled up, or the rare path would set the kernel's registers and size.
#pragma unroll 1
    for (int slot = 0; kMayOverflow && iter.finite.enabled() && swapped_slots >> slot != 0; ++slot) {
      if (swapped_slots >> slot & 1) look_for_overflows(pick(batch.table, slot), pick(terms, slot), pick(cells, slot));
    }
    return marks;
  });
  // Not narrowed first: a part of a product may leave the range of the dtype though the whole does not.
  hot.flush(iter, search, [&](int64_t offset, const auto& totals) {
    Word seen = peek(cell_at(offset).word());
    while (offer(offset, totals, seen)) continue;
    if (kMayOverflow) look_for_overflows(offset, totals, seen);
  });
}

template <class T, int kCount, Combining kHow>
void start_swapping(const Job& job, const Launch& launch) {
  const auto [iter, search] = HotRowIterator::over(vectorize(job.problem, kCount), launch);
  start_blocks(atomic_swap_kernel<T, kCount, kHow>, launch, iter.blocks, iter, search, job.reduction, launch.sink);
}

}  // namespace

bool can_swap(const Problem& problem) { return problem.element_size <= 8; }

void reduce_by_swapping(const Job& job, const Launch& launch) {
  const bool is_extreme = (job.action == Action::kMax || job.action == Action::kMin) && !job.reduction.is_scaled;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (kIsFloat16<T> || std::is_same_v<T, float>) {
      if (is_extreme && splits_into(job.problem, 8)) {
        return start_swapping<T, 8 / sizeof(T), Combining::kExtreme>(job, launch);
      }
    }
    if constexpr (kIsRealFloat<T>) {
      if (is_extreme) return start_swapping<T, 1, Combining::kExtreme>(job, launch);
    }
    if constexpr (sizeof(T) <= 8) start_swapping<T, 1, Combining::kAny>(job, launch);
  });
}

}  // namespace safeops::cuda
