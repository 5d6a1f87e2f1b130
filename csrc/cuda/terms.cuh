// What the reductions without atomics share: how a term is read, added up and written back.
#pragma once

#include "cuda/combiner.cuh"
#include "cuda/iterator.cuh"

namespace safeops::cuda {

// One thread's kCount columns of rows. A row of `dense` is a term, and a key is a row of the table.
template <class T, int kCount, Combining kHow>
struct Columns {
  using Stored = Pack<T, kCount>;
  using Total = Pack<Wide<T>, kCount>;

  struct Term {
    Stored values;
    Wide<T> scale;
  };

  const Problem& rows;
  const Reduction& reduction;
  int64_t bytes_per_key;
  int64_t pack;
  int64_t in_dense = offset_in_row(rows.unit.stride.dense), in_table = offset_in_row(rows.unit.stride.table);

  // Every number names a row, and an unwanted term is zeros.
  __device__ __forceinline__ void load_terms(const int64_t (&numbers)[kInFlight], const bool (&is_wanted)[kInFlight],
                                             Term (&terms)[kInFlight]) const {
    const char* const first = rows.dense + in_dense;
    int64_t offsets[kInFlight];
    if constexpr (kIsRealFloat<T> && kHow == Combining::kSum) {
      if (rows.shared.numbers) return load_shared_terms(numbers, is_wanted, terms);
    }
    locate_dense(rows, numbers, offsets);
    const Wide<T> scale = reduction.is_scaled ? widen(bit_cast<T>(reduction.alpha)) : one(Type<Wide<T>>{});
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      terms[slot] = {is_wanted[slot] ? load_whole<Stored>(first + offsets[slot]) : Stored{}, scale};
    }
  }

  // Counts what is not finite in one term, once its marks have failed.
  __device__ __forceinline__ void tally_term(int64_t number, FaultRecord& tally) const {
    tally_values(rows, number, pack * kCount, (pack + 1) * kCount, tally);
  }

  __device__ __forceinline__ Total identity() const {
    Total total;
#pragma unroll
    for (Wide<T>& value : total.values) value = combiner().identity();
    return total;
  }

  __device__ __forceinline__ void absorb(Total& total, const Term& term) const {
    // A real 1 is exact, and free in a fused multiply-add. A complex 1 would turn an infinity into NaN.
    const bool scales = kIsRealFloat<T> || reduction.is_scaled;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Wide<T> value = widen(term.values.values[i]);
      total.values[i] = combiner()(total.values[i], scales ? multiply(term.scale, value) : value);
    }
  }

  __device__ __forceinline__ void absorb(Total& total, const Total& other) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) total.values[i] = combiner()(total.values[i], other.values[i]);
  }

  __device__ __forceinline__ Stored destination(uint64_t key) const {
    return load_whole<Stored>(rows.table + table_offset(key));
  }

  // Each key is finished once, by one thread for each pack, so this needs no atomic.
  // Returns whether the result is not finite.
  __device__ __forceinline__ bool finish(uint64_t key, const Stored& before, const Total& total) const {
    Stored after;
#pragma unroll
    for (int i = 0; i < kCount; ++i) after.values[i] = narrow<T>(combiner()(widen(before.values[i]), total.values[i]));
    store_whole(rows.table + table_offset(key), after);
    return rows.finite.rejects(after);
  }

  __device__ __forceinline__ void report_finished(const Sink& sink, uint64_t key, const Stored& before) const {
    report_overflows(rows, reduction.order, sink, table_offset(key), bits_of(before), bits_of(destination(key)),
                     kCount);
  }

 private:
  __device__ __forceinline__ void load_shared_terms(const int64_t (&numbers)[kInFlight],
                                                    const bool (&is_wanted)[kInFlight],
                                                    Term (&terms)[kInFlight]) const {
    const SharedRows& shared = rows.shared;
    int64_t sources[kInFlight];
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) sources[slot] = is_wanted[slot] ? shared.number(numbers[slot]) : -1;
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      const bool counts = sources[slot] >= 0;
      terms[slot] = {counts ? load_whole<Stored>(rows.dense + in_dense + sources[slot] * shared.stride) : Stored{},
                     counts && shared.scales ? widen(load_whole<T>(shared.scales + numbers[slot] * sizeof(T))) : 1};
    }
  }

  __device__ __forceinline__ int64_t offset_in_row(int64_t stride) const {
    return computed_once(pack * (kCount > 1 ? int64_t{sizeof(Stored)} : stride));
  }

  __device__ __forceinline__ Combiner<T, kHow> combiner() const { return {reduction}; }

  __device__ __forceinline__ int64_t table_offset(uint64_t key) const { return key * bytes_per_key + in_table; }
};

}  // namespace safeops::cuda
