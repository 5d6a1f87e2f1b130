// The loop of every kernel that visits units in order.
//
// Neighbouring lanes take neighbouring units, so a row of w units gets exactly w lanes: narrow rows
// share a warp, wide ones span several, and no lane idles at any width. A thread handles kInFlight
// units a block apart, and issues each stage's loads together.
#pragma once

#include "cuda/primitives.cuh"
#include "cuda/report.cuh"

namespace safeops::cuda {

struct Batch {
  int64_t first_unit;
  int64_t table[kInFlight];  // offsets; meaningful only where selected
  int64_t dense[kInFlight];
  int64_t indices[kInFlight];  // resolved
  bool exists[kInFlight];
  bool is_selected[kInFlight];

  __device__ __forceinline__ int64_t unit(int slot) const { return first_unit + slot * kThreads; }
};

template <class Body>
__device__ __forceinline__ void for_each_batch_start(const Problem& problem, const Body& body) {
  constexpr int64_t kTile = kThreads * kInFlight;
  for (int64_t unit = blockIdx.x * kTile + threadIdx.x; unit < problem.units; unit += gridDim.x * kTile) body(unit);
}

template <class Body>
__device__ __forceinline__ void for_each_own_unit(const Problem& problem, const Body& body) {
  for_each_batch_start(problem, [&](int64_t first) {
#pragma unroll 1
    for (int64_t unit = first; unit < first + kThreads * kInFlight && unit < problem.units; unit += kThreads)
      body(unit);
  });
}

// Calls `body(batch)` for each of the thread's batches, and then reports what was wrong in them.
// The body returns the finiteness marks of the values that it read.
template <class Body>
__device__ __forceinline__ void walk(const Problem& problem, const Sink& sink, const Body& body) {
  bool bad_index = false;
  uint64_t seen = 0;
  for_each_batch_start(problem, [&](int64_t first) {
    Batch batch;
    batch.first_unit = first;
    auto& indices = batch.indices;
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      batch.exists[slot] = batch.unit(slot) < problem.units;
      // Past the end, read the first index again rather than branch.
      const Offsets offsets = problem.locate(batch.exists[slot] ? batch.unit(slot) : first);
      indices[slot] = offsets.index;
      batch.table[slot] = offsets.table;
      batch.dense[slot] = offsets.dense;
    }
    if (problem.index.data == nullptr) {
#pragma unroll
      for (int64_t& index : indices) index = 0;
    } else if (problem.index.is_64_bit) {
#pragma unroll
      for (int64_t& index : indices) index = load<int64_t>(problem.index.data + index);
    } else {
#pragma unroll
      for (int64_t& index : indices) index = load<int32_t>(problem.index.data + index);
    }
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      indices[slot] = problem.rule.resolve(indices[slot]);
      bad_index |= problem.rule.offends(indices[slot]);
      batch.is_selected[slot] = batch.exists[slot] && problem.rule.selects(indices[slot]);
      if (batch.is_selected[slot]) batch.table[slot] += indices[slot] * problem.indexed_stride;
    }
    seen |= body(batch);
  });

  report(sink, kBadIndex, bad_index && problem.reports_indices,
         [&](Tally& tally) { for_each_own_unit(problem, [&](int64_t unit) { tally_index(problem, unit, tally); }); });
  report(sink, kBadValue, problem.finite.fails(seen), [&](Tally& tally) {
    for_each_own_unit(problem, [&](int64_t unit) { tally_values(problem, unit, 0, problem.unit.elements, tally); });
  });
}

// Loads the selected values of a batch, and zeros for the rest. Returns their finiteness marks.
template <class Value>
__device__ __forceinline__ uint64_t load_batch(const Problem& problem, const Batch& batch, const char* base,
                                               const int64_t (&offsets)[kInFlight], Value (&values)[kInFlight]) {
#pragma unroll
  for (int slot = 0; slot < kInFlight; ++slot) {
    values[slot] = batch.is_selected[slot] ? load_whole<Value>(base + offsets[slot]) : Value{};
  }
  uint64_t seen = 0;
#pragma unroll
  for (const Value& value : values) seen |= problem.finite.marks(value);
  return seen;
}

// For kernels in which a thread owns a few columns of many rows.
struct Packs {
  int64_t per_row;
  Divider by_per_row;

  static Packs of(const Problem& rows, int64_t elements_per_pack) {
    const int64_t count = rows.unit.elements / elements_per_pack;
    return {count, Divider::by(count)};
  }
};

// Calls body(outer, pack) for the thread's share of `count` times a row's packs.
template <class Body>
__device__ __forceinline__ void for_each_own_pack(const Packs& packs, int64_t count, const Body& body) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x; item < count * packs.per_row; item += step) {
    const int64_t outer = packs.by_per_row.divide(item);
    body(outer, item - outer * packs.per_row);
  }
}

}  // namespace safeops::cuda
