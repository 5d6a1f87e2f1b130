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

#include "cuda/terms.cuh"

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
static __global__ __launch_bounds__(kThreads) void keys_kernel(const __grid_constant__ Iterator rows,
                                                               const Divider to_key, const uint64_t no_key,
                                                               uint64_t* keys, int64_t* numbers,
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
  report(sink, kBadValue, rows.finite.fails(seen), [&](FaultRecord& tally) {
    for_each_own_pack(segments.packs, level.terms, [&](int64_t term, int64_t pack) {
      tally_values(rows, level.rows[term], pack * elements, (pack + 1) * elements, tally);
    });
  });
}

// Reduces one chunk's columns. See Note [Reducing in levels].
template <class T, int kCount, Combining kHow, bool kIsFirstLevel>
struct ChunkReducer {
  using Own = Columns<T, kCount, kHow>;
  using Stored = typename Own::Stored;
  using Total = typename Own::Total;
  using Term = std::conditional_t<kIsFirstLevel, typename Own::Term, Total>;

  Own columns;
  const Segments& segments;
  const Level& level;
  const Sink& sink;
  int64_t chunk;

  // Returns the finiteness marks of the terms.
  __device__ __forceinline__ uint64_t run() const {
    const int64_t begin = chunk * level.chunk_length;
    const int64_t end = begin + level.chunk_length < level.terms ? begin + level.chunk_length : level.terms;
    const uint64_t no_key = segments.no_key, left_key = begin > 0 ? level.keys[begin - 1] : no_key;
    uint64_t seen = 0;
    Total total = columns.identity();
#pragma unroll 1
    for (int64_t first = begin; first < end; first += kInFlight) {
      const int remaining = level.terms - first > kInFlight ? kInFlight + 1 : level.terms - first;
      uint64_t keys[kInFlight + 1];
#pragma unroll
      for (int slot = 0; slot <= kInFlight; ++slot) keys[slot] = slot < remaining ? level.keys[first + slot] : no_key;
      Term terms[kInFlight];
      load_terms(first, remaining, keys, terms);
      // Destinations load along with the terms. With few duplicates, there are as many of them.
      Stored befores[kInFlight];
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        const bool finishes = (keys[slot] != no_key) & (keys[slot] != keys[slot + 1]) & (keys[slot] != left_key);
        befores[slot] = finishes ? columns.destination(keys[slot]) : Stored{};
      }
      unsigned suspects = 0;  // a bit for each slot whose result is not finite
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        if (keys[slot] == no_key) continue;
        if constexpr (kIsFirstLevel) seen |= columns.rows.finite.marks(terms[slot].values);
        columns.absorb(total, terms[slot]);
        if (keys[slot] == keys[slot + 1]) continue;
        if (keys[slot] == left_key) {
          hand_on(0, total);
        } else {
          suspects |= columns.finish(keys[slot], befores[slot], total) << slot;
        }
        total = columns.identity();
      }
      // Apart and rolled up, or the rare path would set the kernel's registers and size.
#pragma unroll 1
      for (int slot = 0; suspects >> slot != 0; ++slot) {
        if (suspects >> slot & 1) columns.report_finished(sink, level.keys[first + slot], pick(befores, slot));
      }
    }
    if (level.next_keys) {
      const uint64_t right_key = key_of(end) == level.keys[end - 1] ? key_of(end) : no_key;
      if (right_key != no_key) hand_on(1, total);
      if (right_key != no_key && right_key == left_key) hand_on(0, columns.identity());
      if (columns.pack == 0) {
        level.next_keys[2 * chunk] = level.keys[begin] == left_key ? left_key : no_key;
        level.next_keys[2 * chunk + 1] = right_key;
      }
    }
    return seen;
  }

  __device__ __forceinline__ uint64_t key_of(int64_t term) const {
    return term < level.terms ? level.keys[term] : segments.no_key;
  }

  __device__ __forceinline__ void load_terms(int64_t first, int remaining, const uint64_t (&keys)[kInFlight + 1],
                                             Term (&terms)[kInFlight]) const {
    if constexpr (kIsFirstLevel) {
      int64_t numbers[kInFlight];
      bool is_wanted[kInFlight];
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        numbers[slot] = slot < remaining ? level.rows[first + slot] : 0;
        is_wanted[slot] = keys[slot] != segments.no_key;
      }
      columns.load_terms(numbers, is_wanted, terms);
    } else {
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        terms[slot] =
            keys[slot] != segments.no_key ? load_whole<Total>(level.totals + total_offset(first + slot)) : Total{};
      }
    }
  }

  __device__ __forceinline__ int64_t total_offset(int64_t term) const {
    return (term * segments.packs.per_row + columns.pack) * int64_t{sizeof(Total)};
  }

  __device__ __forceinline__ void hand_on(int side, const Total& total) const {
    store_whole(level.next_totals + total_offset(2 * chunk + side), total);
  }
};

template <class T, int kCount, Combining kHow, bool kIsFirstLevel>
__global__ __launch_bounds__(kThreads, 2) void reduce_level_kernel(const __grid_constant__ Problem rows,
                                                                   const __grid_constant__ Reduction reduction,
                                                                   const __grid_constant__ Segments segments,
                                                                   const __grid_constant__ Level level,
                                                                   const __grid_constant__ Sink sink) {
  const auto columns = [&](int64_t pack) {
    return Columns<T, kCount, kHow>{rows, reduction, segments.bytes_per_key, pack};
  };
  [[maybe_unused]] uint64_t seen = 0;
  for_each_own_pack(segments.packs, level.chunks, [&](int64_t chunk, int64_t pack) {
    seen |= ChunkReducer<T, kCount, kHow, kIsFirstLevel>{columns(pack), segments, level, sink, chunk}.run();
  });
  if constexpr (kIsFirstLevel) {
    report(sink, kBadValue, rows.finite.fails(seen), [&](FaultRecord& tally) {
      for_each_own_pack(segments.packs, level.chunks, [&](int64_t chunk, int64_t pack) {
        const int64_t length = level.chunk_length;
#pragma unroll 1
        for (int64_t term = chunk * length; term < (chunk + 1) * length && term < level.terms; ++term) {
          columns(pack).tally_term(level.rows[term], tally);
        }
      });
    });
  }
}

}  // namespace safeops::cuda
