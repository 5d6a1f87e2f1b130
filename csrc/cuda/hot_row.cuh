// Note [A hot row]
//
// Atomics on one address run one after another, so a row that gets half of the terms would set a
// kernel's time. Each warp therefore reads the same 32 sampled indices. If one of them is frequent,
// its terms stay in registers, in the wide type, and reach the table once for each warp. That works
// because the iterator's step is a multiple of the row, so a thread never changes column. Sampling only
// guesses: whichever row it picks, or none, every term is counted once.
#pragma once

#include "cuda/iterator.cuh"

namespace safeops::cuda {

struct HotSearch {
  int64_t rows;     // 0: do not look
  int64_t columns;  // units in a row
  int samples;      // that must agree
};

struct HotRowIterator {
  Iterator iter;
  HotSearch search;

  static HotRowIterator over(const Problem& vectorized, const Launch& launch) {
    const int64_t columns = vectorized.axes[0].stride.table != 0 ? vectorized.axes[0].size : 1,
                  rows = vectorized.units / columns;
    Iterator iter = Iterator::over(
        vectorized, blocks_for(launch, vectorized.units, kInFlight, tuning().hot_blocks_per_multiprocessor));
    // Rounding the threads down to whole rows must not idle many of them.
    bool looks = rows >= tuning().hot_search_rows && 8 * columns <= iter.threads;
    // An index and a column must be all that a destination depends on.
    for (int axis = 1; axis < vectorized.rank; ++axis) looks &= vectorized.axes[axis].stride.table == 0;
    if (!looks) return {Iterator::over(vectorized, blocks_for(launch, vectorized.units, kInFlight)), {0, 1, 0}};
    iter.threads -= iter.threads % columns;
    return {iter, {rows, columns, static_cast<int>(tuning().hot_samples)}};
  }
};

inline constexpr int64_t kNoRow = -1;

// Every lane of the warp must call this, and all get the same answer: a selected index, or kNoRow.
__device__ __forceinline__ int64_t find_hot_row(const Iterator& iter, const HotSearch& search) {
  if (search.rows == 0) return kNoRow;
  // Steps of the golden ratio spread evenly, and fall in with no period of the data.
  const uint64_t fraction = own_lane() * 0x9e3779b9u >> 8;
  const auto row = static_cast<int64_t>(fraction * search.rows >> 24);
  const int64_t index = iter.rule.resolve(iter.index.at(iter.locate(row * search.columns).index));
  const int64_t sample = iter.rule.selects(index) ? index : kNoRow;
  int most = 0, winner = 0;
#pragma unroll 4
  for (int lane = 0; lane < kLanes / 2; ++lane) {
    // The low half is enough for a guess.
    const bool agrees = from_lane(static_cast<uint32_t>(sample), lane) == static_cast<uint32_t>(sample);
    const int votes = __popc(__ballot_sync(kWholeWarp, agrees && sample != kNoRow));
    if (votes > most) {
      most = votes;
      winner = lane;
    }
  }
  return most >= search.samples ? from_lane(sample, winner) : kNoRow;
}

// One thread's share of the hot row.
template <class T, int kCount, class Combine>
class HotTotal {
 public:
  // Every lane of the warp must call this.
  __device__ __forceinline__ HotTotal(const Iterator& iter, const HotSearch& search, Combine combine)
      : row_(find_hot_row(iter, search)), combine_(combine) {
#pragma unroll
    for (Wide<T>& total : totals_.values) total = combine.identity();
  }

  // For a selected index.
  __device__ __forceinline__ bool takes(int64_t index) const { return index == row_; }

  __device__ __forceinline__ void absorb(const Pack<T, kCount>& terms) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) totals_.values[i] = combine_(totals_.values[i], widen(terms.values[i]));
  }

  // Every lane of the warp must call this. One lane for each column calls `write(table offset, wide totals)`.
  template <class Write>
  __device__ __forceinline__ void flush(const Iterator& iter, const HotSearch& search, const Write& write) {
    if (row_ == kNoRow) return;
#pragma unroll 1
    for (int64_t distance = search.columns; distance < kLanes; distance *= 2) {
      const int lane = own_lane() + static_cast<int>(distance);
      const auto others = from_lane(totals_, lane % kLanes);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (lane < kLanes) totals_.values[i] = combine_(totals_.values[i], others.values[i]);
      }
    }
    bool matters = false;
#pragma unroll
    for (const Wide<T>& total : totals_.values) matters |= bits_of(total).low != bits_of(combine_.identity()).low;
    // A total that matters came from this lane or a later one, so this lane's first unit exists.
    if (own_lane() < search.columns && matters) {
      write(iter.locate(own_thread()).table + row_ * iter.indexed_stride, totals_);
    }
  }

 private:
  int64_t row_;
  Combine combine_;
  Pack<Wide<T>, kCount> totals_;
};

}  // namespace safeops::cuda
