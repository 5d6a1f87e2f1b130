// Kernels over rows that are sorted by destination.
//
// Note [Reducing in levels]
//
// A thread owns kCount columns of kChunk consecutive terms, so a row with half of all the terms
// costs no more than any other. A run of equal keys inside the chunk is finished on the spot. The
// chunk's first and last runs may go on in its neighbours, so their totals become the two terms
// that it hands to the next level, still sorted and still in the wide type. Each level is
// kChunk / 2 times shorter; the last is one chunk, and finishes everything. The order of operations
// depends on the indices alone, so results repeat bit for bit.
#pragma once

#include "cuda/walk.cuh"

namespace safeops::cuda {

struct Level {
  int64_t terms;
  const uint64_t* keys;  // ascending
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
static __global__ __launch_bounds__(kThreads) void keys_kernel(const __grid_constant__ Problem rows,
                                                               const Divider to_key, const uint64_t no_key,
                                                               uint64_t* keys, int64_t* numbers,
                                                               const __grid_constant__ Sink sink) {
  const bool writes_nothing = scan_faulted(sink);
  walk(rows, sink, [&](const Batch& batch) {
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (!batch.exists[slot]) continue;
      keys[batch.unit(slot)] = batch.is_selected[slot] && !writes_nothing ? to_key.divide(batch.table[slot]) : no_key;
      numbers[batch.unit(slot)] = batch.unit(slot);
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
    const int64_t begin = chunk * kChunk, end = begin + kChunk < level.terms ? begin + kChunk : level.terms;
    uint64_t seen = 0, key = level.keys[begin];
    bool is_first_run = true;
    Total total = identity();
#pragma unroll 1
    for (int64_t first = begin; first < end; first += kInFlight) {
      uint64_t keys[kInFlight];
      int64_t offsets[kInFlight];
      Term terms[kInFlight];
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        const int64_t term = first + slot < end ? first + slot : first;
        keys[slot] = level.keys[term];
        offsets[slot] = kIsFirstLevel ? level.rows[term] : term;
      }
#pragma unroll
      for (int64_t& offset : offsets) offset = offset_of(offset);
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        const char* address = (kIsFirstLevel ? rows.dense : level.totals) + offsets[slot];
        terms[slot] = keys[slot] != segments.no_key ? load_whole<Term>(address) : Term{};
      }
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        if (first + slot >= end) break;
        if (keys[slot] != key) {
          is_first_run&& level.next_keys ? hand_on(0, key, total) : finish(key, total);
          is_first_run = false;
          key = keys[slot];
          total = identity();
        }
        if constexpr (kIsFirstLevel) seen |= rows.finite.marks(terms[slot]);
        absorb(total, terms[slot]);
      }
    }
    if (level.next_keys) {
      if (is_first_run) hand_on(0, key, identity());
      hand_on(1, key, total);
    } else {
      finish(key, total);
    }
    return seen;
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

  __device__ __forceinline__ void hand_on(int side, uint64_t key, const Total& total) const {
    if (pack == 0) level.next_keys[2 * chunk + side] = key;
    store_whole(level.next_totals + total_offset(2 * chunk + side), total);
  }

  // Each key is finished once, by one thread for each pack, so this needs no atomic.
  __device__ __forceinline__ void finish(uint64_t key, const Total& total) const {
    if (key == segments.no_key) return;
    const int64_t offset = key * segments.bytes_per_key + pack * kCount * rows.unit.stride.table;
    const Stored before = load_whole<Stored>(rows.table + offset);
    Stored after;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      after.values[i] = narrow<T>(reduction.combine(widen(before.values[i]), total.values[i]));
    store_whole(rows.table + offset, after);
    if (rows.finite.rejects(after))
      report_overflows(rows, reduction.order, sink, offset, bits_of(before), bits_of(after), kCount);
  }
};

template <class T, int kCount, bool kIsFirstLevel>
__global__ __launch_bounds__(kThreads, 2) void reduce_level_kernel(const __grid_constant__ Problem rows,
                                                                   const __grid_constant__ Reduction reduction,
                                                                   const __grid_constant__ Segments segments,
                                                                   const __grid_constant__ Level level,
                                                                   const __grid_constant__ Sink sink) {
  const int64_t chunks = (level.terms + kChunk - 1) / kChunk;
  uint64_t seen = 0;
  for_each_own_pack(segments.packs, chunks, [&](int64_t chunk, int64_t pack) {
    seen |= ChunkReducer<T, kCount, kIsFirstLevel>{rows, reduction, segments, level, sink, chunk, pack}.run();
  });
  if constexpr (kIsFirstLevel) {
    report(sink, kBadValue, rows.finite.fails(seen), [&](Tally& tally) {
      for_each_own_pack(segments.packs, chunks, [&](int64_t chunk, int64_t pack) {
#pragma unroll 1
        for (int64_t term = chunk * kChunk; term < (chunk + 1) * kChunk && term < level.terms; ++term) {
          tally_values(rows, level.rows[term], pack * kCount, (pack + 1) * kCount, tally);
        }
      });
    });
  }
}

}  // namespace safeops::cuda
