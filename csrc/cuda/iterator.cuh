// The loop of every kernel that visits units in order.
//
// Neighbouring lanes take neighbouring units, so a row of w units gets exactly w lanes: narrow rows
// share a warp, wide ones span several, and no lane idles at any width. A thread handles kInFlight
// units a grid apart, and issues each stage's loads together.
#pragma once

#include "cuda/primitives.cuh"
#include "cuda/report.cuh"

namespace safeops::cuda {

// A problem, and how a grid shares it out.
struct Iterator : Problem {
  int64_t blocks;
  int64_t threads;  // that take part; also the step from one of a thread's units to its next
  bool is_narrow;   // unit numbers and strides fit 32 bits. Offsets need not

  static Iterator over(const Problem& problem, int64_t blocks) {
    uint64_t strides = 0;
    for (int axis = 0; axis < problem.rank; ++axis) {
      strides |= problem.axes[axis].stride.index | problem.axes[axis].stride.table | problem.axes[axis].stride.dense;
    }
    return {problem, blocks, blocks * kThreads,
            problem.units <= tuning().narrow_iterator_units && strides <= UINT32_MAX};
  }
};

// For a kernel that reports nothing.
template <class... Parameters, class... Arguments>
void start_silent_iterator(void (*kernel)(Iterator, Parameters...), const Launch& launch, const Problem& problem,
                           const Arguments&... arguments) {
  const Iterator iter = Iterator::over(problem, blocks_for(launch, problem.units, kInFlight));
  start_blocks(kernel, launch, iter.blocks, iter, arguments...);
}

template <class... Parameters, class... Arguments>
void start_iterator(void (*kernel)(Iterator, Parameters...), const Launch& launch, const Problem& problem,
                    const Arguments&... arguments) {
  start_silent_iterator(kernel, launch, problem, arguments..., launch.sink);
}

struct Batch {
  int64_t units[kInFlight];  // one that does not exist repeats one that does, to save a branch
  bool exists[kInFlight];
  // The rest is set by `select`.
  int64_t table[kInFlight];  // offsets; that of index 0 where nothing is selected
  int64_t dense[kInFlight];
  int64_t raw_indices[kInFlight];
  int64_t indices[kInFlight];  // resolved
  bool is_selected[kInFlight];
};

__device__ __forceinline__ uint64_t divide(const Divider& divider, uint64_t n) { return divider.divide(n); }

// For n < 2^31. A Divider's multiplier is a fraction of 2^64, plus one; this takes the same fraction of 2^32.
__device__ __forceinline__ uint32_t divide(const Divider& divider, uint32_t n) {
  return (__umulhi(n, static_cast<uint32_t>((divider.multiplier - 1) >> 32) + 1) + n) >> divider.shift;
}

// Problem::locate for a whole batch. With a 32-bit Count it takes a fraction of the instructions.
template <class Count>
__device__ __forceinline__ void locate(const Iterator& iter, const Batch& batch, Offsets (&offsets)[kInFlight]) {
  const auto advance = [](Offsets& offset, const Offsets& stride, uint64_t steps) {
    offset.index += steps * static_cast<Count>(stride.index);
    offset.table += steps * static_cast<Count>(stride.table);
    offset.dense += steps * static_cast<Count>(stride.dense);
  };
  Count rests[kInFlight];
#pragma unroll
  for (int slot = 0; slot < kInFlight; ++slot) rests[slot] = static_cast<Count>(batch.units[slot]);
#pragma unroll 1
  for (int number = 0; number < iter.rank; ++number) {
    const Axis& axis = iter.axes[number];
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      const Count outer = divide(axis.divider, rests[slot]);
      advance(offsets[slot], axis.stride, rests[slot] - outer * static_cast<Count>(axis.size));
      rests[slot] = outer;
    }
  }
}

// The offsets in `dense` of any kInFlight units, with one loop over the axes for them all.
__device__ __forceinline__ void locate_dense(const Problem& problem, const int64_t (&units)[kInFlight],
                                             int64_t (&offsets)[kInFlight]) {
  int64_t rests[kInFlight];
#pragma unroll
  for (int slot = 0; slot < kInFlight; ++slot) {
    rests[slot] = units[slot];
    offsets[slot] = 0;
  }
#pragma unroll 1
  for (int number = 0; number < problem.rank - 1; ++number) {
    const Axis& axis = problem.axes[number];
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      const int64_t outer = axis.divider.divide(rests[slot]);
      offsets[slot] += (rests[slot] - outer * axis.size) * axis.stride.dense;
      rests[slot] = outer;
    }
  }
#pragma unroll
  for (int slot = 0; slot < kInFlight; ++slot)
    offsets[slot] += rests[slot] * problem.axes[problem.rank - 1].stride.dense;
}

// Finds the offsets of a batch's units, and reads their indices. Returns whether one of those offends.
__device__ __forceinline__ bool select(const Iterator& iter, Batch& batch) {
  Offsets offsets[kInFlight] = {};
  iter.is_narrow ? locate<uint32_t>(iter, batch, offsets) : locate<uint64_t>(iter, batch, offsets);
  auto& raws = batch.raw_indices;
  if (iter.index.data == nullptr) {
#pragma unroll
    for (int64_t& raw : raws) raw = 0;
  } else if (iter.index.is_64_bit) {
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) raws[slot] = load<int64_t>(iter.index.data + offsets[slot].index);
  } else {
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) raws[slot] = load<int32_t>(iter.index.data + offsets[slot].index);
  }
  bool offends = false;
#pragma unroll
  for (int slot = 0; slot < kInFlight; ++slot) {
    const int64_t index = batch.indices[slot] = iter.rule.resolve(raws[slot]);
    offends |= iter.rule.offends(index);
    batch.is_selected[slot] = batch.exists[slot] && iter.rule.selects(index);
    batch.table[slot] = offsets[slot].table + (batch.is_selected[slot] ? index * iter.indexed_stride : 0);
    batch.dense[slot] = offsets[slot].dense;
  }
  return offends;
}

// Counts the index in one slot, if it offends, for `units` units from `unit` on.
__device__ __forceinline__ void tally_slot(const Iterator& iter, const Batch& batch, int slot, int64_t unit, int units,
                                           FaultRecord& tally) {
  if (!batch.exists[slot] || !iter.rule.offends(batch.indices[slot])) return;
  const int64_t position = iter.position(unit, {0, batch.table[slot], 0}, 0);
  tally.add({position, batch.raw_indices[slot], {0, 0}}, units * iter.unit.elements);
}

__device__ __forceinline__ int64_t first_own_unit(const Iterator& iter) {
  return own_thread() < iter.threads ? own_thread() : iter.units;
}

// Calls `body(batch)` for units `first`, `first + step` and so on. Returns whether an index in them offends.
template <class Body>
__device__ __forceinline__ bool for_each_batch(const Iterator& iter, int64_t first, int64_t step, const Body& body) {
  bool offends = false;
#pragma unroll 1
  for (; first < iter.units; first += kInFlight * step) {
    Batch batch;
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      batch.exists[slot] = first + slot * step < iter.units;
      batch.units[slot] = batch.exists[slot] ? first + slot * step : first;
    }
    offends |= select(iter, batch);
    body(batch);
  }
  return offends;
}

template <class Body>
__device__ __forceinline__ bool for_each_own_batch(const Iterator& iter, const Body& body) {
  return for_each_batch(iter, first_own_unit(iter), iter.threads, body);
}

// Every thread of the block must call this, with what it saw in its own units.
__device__ __forceinline__ void report_own_units(const Iterator& iter, const Sink& sink, bool bad_index,
                                                 uint64_t seen) {
  // By batches again, so that a launch of nothing but bad indices is not much slower than a clean one.
  report(sink, kBadIndex, bad_index && iter.reports_indices, [&](FaultRecord& tally) {
    for_each_own_batch(iter, [&](const Batch& batch) {
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) tally_slot(iter, batch, slot, batch.units[slot], 1, tally);
    });
  });
  report(sink, kBadValue, iter.finite.fails(seen), [&](FaultRecord& tally) {
#pragma unroll 1
    for (int64_t unit = first_own_unit(iter); unit < iter.units; unit += iter.threads)
      tally_values(iter, unit, 0, iter.unit.elements, tally);
  });
}

// Calls `body(batch)` for each of the thread's batches, and then reports what was wrong in them.
// The body returns the finiteness marks of the values that it read.
template <class Body>
__device__ __forceinline__ void visit(const Iterator& iter, const Sink& sink, const Body& body) {
  uint64_t seen = 0;
  const bool bad_index = for_each_own_batch(iter, [&](const Batch& batch) { seen |= body(batch); });
  report_own_units(iter, sink, bad_index, seen);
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
  for (int64_t item = own_thread(); item < count * packs.per_row; item += step) {
    const int64_t outer = packs.by_per_row.divide(item);
    body(outer, item - outer * packs.per_row);
  }
}

}  // namespace safeops::cuda
