// Kernels over rows that are sorted by destination.
//
// Note [Reducing in levels]
//
// A thread owns kCount columns of one chunk of consecutive terms, so a row with half of all the
// terms costs no more than any other. A run of equal keys that lies inside the chunk is finished on
// the spot. The totals of the runs that go on to the left and to the right become the two terms
// that it hands to the next level, still in the wide type; where there is no such run, the term has
// no key and is neither written nor read. Each level is half a chunk times shorter; the last is one
// chunk, and finishes everything. The order of operations depends on the indices and shapes alone,
// so results repeat bit for bit.
#pragma once

#include "cuda/walk.cuh"

namespace safeops::cuda {

struct Level {
  int64_t terms;
  int64_t chunks;
  int64_t chunk_length;  // a multiple of kInFlight
  const uint64_t* keys;  // equal ones are neighbours
  const int64_t* rows;   // first level: which row of `dense` each term is
  const char* totals;    // later levels: one contiguous row for each term
  uint64_t* next_keys;   // null on the last level
  char* next_totals;
};

struct Segments {
  int64_t bytes_per_key;
  uint64_t no_key;  // of the rows that go nowhere; it sorts last
  Packs packs;
};

// Checks each index, before it is narrowed to a key. `rows` has no finiteness test.
static __global__ __launch_bounds__(kThreads) void keys_kernel(const __grid_constant__ Walk rows, const Divider to_key,
                                                               const uint64_t no_key, uint64_t* keys, int64_t* numbers,
                                                               const __grid_constant__ Sink sink) {
  const bool writes_nothing = scan_faulted(sink);
  visit(rows, sink, [&](const Batch& batch) {
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (!batch.exists[slot]) continue;
      keys[batch.units[slot]] = batch.is_selected[slot] && !writes_nothing ? to_key.divide(batch.table[slot]) : no_key;
      numbers[batch.units[slot]] = batch.units[slot];
    }
    return uint64_t{0};
  });
}

// The sort is stable, so the last row of a run is the one that wins on the CPU too.
template <class Value>
__global__ __launch_bounds__(kThreads) void assign_last_kernel(const __grid_constant__ Problem rows,
                                                               const Segments segments, const Level level,
                                                               const __grid_constant__ Sink sink) {
  const int64_t elements = sizeof(Value) / rows.element_size;
  uint64_t seen = 0;
  for_each_own_pack(segments.packs, level.terms, [&](int64_t term, int64_t pack) {
    const uint64_t key = level.keys[term];
    if (key == segments.no_key) return;
    const int64_t column = pack * elements;
    const auto value =
        load_whole<Value>(rows.dense + rows.locate(level.rows[term]).dense + column * rows.unit.stride.dense);
    seen |= rows.finite.marks(value);
    if (term + 1 == level.terms || level.keys[term + 1] != key) {
      store_whole(rows.table + key * segments.bytes_per_key + column * rows.unit.stride.table, value);
    }
  });
  report(sink, kBadValue, rows.finite.fails(seen), [&](Tally& tally) {
    for_each_own_pack(segments.packs, level.terms, [&](int64_t term, int64_t pack) {
      tally_values(rows, level.rows[term], pack * elements, (pack + 1) * elements, tally);
    });
  });
}

// Reduces one chunk's columns. See Note [Reducing in levels].
template <class T, int kCount, bool kIsFirstLevel>
struct ChunkReducer {
  using Stored = Pack<T, kCount>;
  using Total = Pack<Wide<T>, kCount>;
  using Term = std::conditional_t<kIsFirstLevel, Stored, Total>;

  const Problem& rows;
  const Reduction& reduction;
  const Segments& segments;
  const Level& level;
  const Sink& sink;
  int64_t chunk;
  int64_t pack;

  // Returns the finiteness marks of the terms.
  __device__ __forceinline__ uint64_t run() const {
    const int64_t begin = chunk * level.chunk_length;
    const int64_t end = begin + level.chunk_length < level.terms ? begin + level.chunk_length : level.terms;
    const uint64_t no_key = segments.no_key, left_key = begin > 0 ? level.keys[begin - 1] : no_key;
    uint64_t seen = 0;
    Total total = identity();
#pragma unroll 1
    for (int64_t first = begin; first < end; first += kInFlight) {
      uint64_t keys[kInFlight + 1];
      int64_t offsets[kInFlight];
#pragma unroll
      for (int slot = 0; slot <= kInFlight; ++slot) keys[slot] = key_of(first + slot);
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        const int64_t term = first + slot < end ? first + slot : first;
        offsets[slot] = kIsFirstLevel ? level.rows[term] : term;
      }
#pragma unroll
      for (int64_t& offset : offsets) offset = offset_of(offset);
      // Destinations load along with the terms. With few duplicates, there are as many of them.
      Term terms[kInFlight];
      Stored befores[kInFlight];
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        const char* address = (kIsFirstLevel ? rows.dense : level.totals) + offsets[slot];
        terms[slot] = keys[slot] != no_key ? load_whole<Term>(address) : Term{};
        const bool finishes = keys[slot] != no_key && keys[slot] != keys[slot + 1] && keys[slot] != left_key;
        befores[slot] = finishes ? load_whole<Stored>(rows.table + table_offset(keys[slot])) : Stored{};
      }
      unsigned suspects = 0;  // a bit for each slot whose result is not finite
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        if (keys[slot] == no_key) continue;
        if constexpr (kIsFirstLevel) seen |= rows.finite.marks(terms[slot]);
        absorb(total, terms[slot]);
        if (keys[slot] == keys[slot + 1]) continue;
        if (keys[slot] == left_key) {
          hand_on(0, total);
        } else if (rows.finite.rejects(finish(keys[slot], befores[slot], total))) {
          suspects |= 1 << slot;
        }
        total = identity();
      }
      // Apart and rolled up, or the rare path would set the kernel's registers and size.
#pragma unroll 1
      for (int slot = 0; kHoldsFloats<T> && suspects >> slot != 0; ++slot) {
        if ((suspects >> slot & 1) == 0) continue;
        const int64_t offset = table_offset(level.keys[first + slot]);
        report_overflows(rows, reduction.order, sink, offset, bits_of(pick(befores, slot)),
                         bits_of(load_whole<Stored>(rows.table + offset)), kCount);
      }
    }
    if (level.next_keys) {
      const uint64_t right_key = key_of(end) == level.keys[end - 1] ? key_of(end) : no_key;
      if (right_key != no_key) hand_on(1, total);
      if (right_key != no_key && right_key == left_key) hand_on(0, identity());
      if (pack == 0) {
        level.next_keys[2 * chunk] = level.keys[begin] == left_key ? left_key : no_key;
        level.next_keys[2 * chunk + 1] = right_key;
      }
    }
    return seen;
  }

  __device__ __forceinline__ uint64_t key_of(int64_t term) const {
    return term < level.terms ? level.keys[term] : segments.no_key;
  }

  __device__ __forceinline__ int64_t table_offset(uint64_t key) const {
    return key * segments.bytes_per_key + pack * kCount * rows.unit.stride.table;
  }

  __device__ __forceinline__ int64_t offset_of(int64_t row) const {
    if constexpr (kIsFirstLevel)
      return rows.locate(row).dense + pack * kCount * rows.unit.stride.dense;
    else
      return total_offset(row);
  }

  __device__ __forceinline__ int64_t total_offset(int64_t term) const {
    return (term * segments.packs.per_row + pack) * int64_t{sizeof(Total)};
  }

  __device__ __forceinline__ Total identity() const {
    Total total;
#pragma unroll
    for (Wide<T>& value : total.values) value = reduction.identity<Wide<T>>();
    return total;
  }

  __device__ __forceinline__ void absorb(Total& total, const Term& term) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kIsFirstLevel)
        total.values[i] = reduction.combine(total.values[i], reduction.term(term.values[i]));
      else
        total.values[i] = reduction.combine(total.values[i], term.values[i]);
    }
  }

  __device__ __forceinline__ void hand_on(int side, const Total& total) const {
    store_whole(level.next_totals + total_offset(2 * chunk + side), total);
  }

  // Each key is finished once, by one thread for each pack, so this needs no atomic.
  __device__ __forceinline__ Stored finish(uint64_t key, const Stored& before, const Total& total) const {
    Stored after;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      after.values[i] = narrow<T>(reduction.combine(widen(before.values[i]), total.values[i]));
    store_whole(rows.table + table_offset(key), after);
    return after;
  }
};

template <class T, int kCount, bool kIsFirstLevel>
__global__ __launch_bounds__(kThreads, 2) void reduce_level_kernel(const __grid_constant__ Problem rows,
                                                                   const __grid_constant__ Reduction reduction,
                                                                   const __grid_constant__ Segments segments,
                                                                   const __grid_constant__ Level level,
                                                                   const __grid_constant__ Sink sink) {
  [[maybe_unused]] uint64_t seen = 0;
  for_each_own_pack(segments.packs, level.chunks, [&](int64_t chunk, int64_t pack) {
    seen |= ChunkReducer<T, kCount, kIsFirstLevel>{rows, reduction, segments, level, sink, chunk, pack}.run();
  });
  if constexpr (kIsFirstLevel && kHoldsFloats<T>) {
    report(sink, kBadValue, rows.finite.fails(seen), [&](Tally& tally) {
      for_each_own_pack(segments.packs, level.chunks, [&](int64_t chunk, int64_t pack) {
        const int64_t length = level.chunk_length;
#pragma unroll 1
        for (int64_t term = chunk * length; term < (chunk + 1) * length && term < level.terms; ++term) {
          tally_values(rows, level.rows[term], pack * kCount, (pack + 1) * kCount, tally);
        }
      });
    });
  }
}

}  // namespace safeops::cuda
