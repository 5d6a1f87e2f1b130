// Bags and segments.
#include "core/bags.h"
#include "cuda/iterator.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

struct Suspicions {
  bool bad_offset = false;
  bool bad_index = false;
  uint64_t values = 0;  // finiteness marks
  uint64_t scales = 0;
};

// How the lanes of a warp divide their work. An item is one pack of one bag. A warp takes `width`
// neighbouring items, so that its loads stay together, and each has kLanes / width lanes, which take
// its ids by turns.
struct Crew {
  Packs packs;
  int width;  // a power of two

  __device__ __forceinline__ int members() const { return kLanes / width; }
  __device__ __forceinline__ int own_turn() const { return own_lane() / width; }

  // Calls body(bag, pack) in every lane of the warp alike, so `bag` may be `count` or more.
  template <class Body>
  __device__ __forceinline__ void for_each_own_item(int64_t count, const Body& body) const {
    const int64_t step = int64_t{gridDim.x} * (kThreads / kLanes) * width;
#pragma unroll 1
    for (int64_t first = own_thread() / kLanes * width; first < count * packs.per_row; first += step) {
      const int64_t item = first + (own_lane() & (width - 1)), bag = packs.by_per_row.divide(item);
      body(bag, item - bag * packs.per_row);
    }
  }

  // Calls body(first id, end of the bag, kInFlight indices) for this lane's turns at a bag.
  template <class Body>
  __device__ __forceinline__ void for_each_own_turn(const Problem& rows, const Bags& bags, int64_t bag,
                                                    const Body& body) const {
    if (bag >= bags.count) return;
    const int64_t end = bags.begin(bag + 1);
    const int step = members() * kInFlight;
#pragma unroll 1
    for (int64_t first = bags.begin(bag) + own_turn() * kInFlight; first < end; first += step) {
      int64_t indices[kInFlight];
      // Past the end, read the first id again rather than branch.
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot)
        indices[slot] = rows.locate(first + slot < end ? first + slot : first).index;
#pragma unroll
      for (int64_t& index : indices) index = rows.index.at(index);
      body(first, end, indices);
    }
  }
};

// Every lane of the warp must call this. The lanes of one item all get its result.
template <class T, int kCount, bool kIsSum>
__device__ __forceinline__ Pack<T, kCount> reduce_bag(const Problem& rows, const Bags& bags, const Crew& crew,
                                                      bool is_max, int64_t bag, int64_t pack, Suspicions& suspicions) {
  const char* const table = rows.table + pack * kCount * rows.unit.stride.table;
  Pack<Wide<T>, kCount> totals;
#pragma unroll
  for (Wide<T>& total : totals.values) total = kIsSum ? 0 : is_max ? -INFINITY : INFINITY;
  int64_t members = 0;
  crew.for_each_own_turn(rows, bags, bag, [&](int64_t first, int64_t end, const int64_t (&indices)[kInFlight]) {
    bool is_member[kInFlight];
    Pack<T, kCount> terms[kInFlight];
    T scales[kInFlight];
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      suspicions.bad_index |= rows.rule.offends(indices[slot]);
      is_member[slot] = first + slot < end && rows.rule.selects(indices[slot]);
      terms[slot] = is_member[slot] ? load_whole<Pack<T, kCount>>(table + indices[slot] * rows.indexed_stride)
                                    : Pack<T, kCount>{};
      scales[slot] =
          is_member[slot] && bags.scales ? load_whole<T>(bags.scales + (first + slot) * sizeof(T)) : narrow<T>(1);
    }
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (!is_member[slot]) continue;
      ++members;
      suspicions.values |= rows.finite.marks(terms[slot]);
      suspicions.scales |= rows.finite.marks(scales[slot]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const Wide<T> total = totals.values[i], term = widen(terms[slot].values[i]);
        totals.values[i] = kIsSum ? total + widen(scales[slot]) * term : extreme(total, term, is_max, true);
      }
    }
  });
#pragma unroll 1
  for (int distance = crew.width; distance < kLanes; distance *= 2) {
    members += from_lane(members, own_lane() ^ distance);
    const auto others = from_lane(totals, own_lane() ^ distance);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Wide<T> total = totals.values[i];
      totals.values[i] = kIsSum ? total + others.values[i] : extreme(total, others.values[i], is_max, true);
    }
  }
  Pack<T, kCount> results;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    results.values[i] = narrow<T>(members == 0 ? 0 : bags.is_mean ? totals.values[i] / members : totals.values[i]);
  }
  return results;
}

// Reads the bag again, from the cache, until each of its extremes has turned up.
template <class T, int kCount>
__device__ __forceinline__ void find_args(const Problem& rows, const Bags& bags, const ArgExtremes& args, int64_t bag,
                                          int64_t pack, const Pack<T, kCount>& extremes, int64_t position) {
  const char* const table = rows.table + pack * kCount * rows.unit.stride.table;
  unsigned missing = (1u << kCount) - 1;
  const auto note = [&](int i, int64_t place) {
    store_whole(args.data + 8 * (position + i), place);
    missing &= ~(1u << i);
  };
#pragma unroll 1
  for (int64_t id = bags.begin(bag), end = bags.begin(bag + 1); id < end && missing != 0; ++id) {
    const int64_t index = rows.index.at(rows.locate(id).index);
    if (!rows.rule.selects(index)) continue;
    const auto terms = load_whole<Pack<T, kCount>>(table + index * rows.indexed_stride);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((missing >> i & 1) && widen(terms.values[i]) == widen(extremes.values[i])) note(i, index);
    }
  }
#pragma unroll 1
  for (int i = 0; missing != 0; ++i) {
    if (missing >> i & 1) note(i, args.none);
  }
}

// A thread keeps the totals of kCount columns of one bag in float32 or wider. The lane with the
// first turn writes them, and tallies everything but the ids.
template <class T, int kCount, bool kIsSum>
__global__ __launch_bounds__(kThreads,
                             2) void bag_kernel(const __grid_constant__ Problem rows, const __grid_constant__ Bags bags,
                                                const bool is_max, const __grid_constant__ ArgExtremes args,
                                                const __grid_constant__ Crew crew, const __grid_constant__ Sink sink) {
  Suspicions suspicions;
  uint64_t results_seen = 0;
  const bool leads = crew.own_turn() == 0;
  const auto position_of = [&](int64_t bag, int64_t pack) { return (bag * crew.packs.per_row + pack) * kCount; };
  crew.for_each_own_item(bags.offset_count, [&](int64_t bag, int64_t pack) {
    if (leads && pack == 0 && bag < bags.offset_count) suspicions.bad_offset |= bags.offends(bag);
    const auto results = reduce_bag<T, kCount, kIsSum>(rows, bags, crew, is_max, bag, pack, suspicions);
    if (!leads || bag >= bags.count) return;
    results_seen |= rows.finite.marks(results);
    store_whole(rows.dense + position_of(bag, pack) * sizeof(T), results);
    if (!kIsSum && args.data) find_args(rows, bags, args, bag, pack, results, position_of(bag, pack));
  });

  const unsigned suspected =
      (suspicions.bad_offset && rows.reports_indices) << kBadOffset |
      (suspicions.bad_index && rows.reports_indices) << kBadIndex | rows.finite.fails(suspicions.values) << kBadValue |
      rows.finite.fails(suspicions.scales) << kBadScale | rows.finite.fails(results_seen) << kOverflow;
  if (!__syncthreads_or(suspected != 0)) return;
  // Only bad offsets make bags overlap, and they outrank whatever is then counted twice.
#pragma unroll 1
  for (int rank = kBadOffset; rank <= kOverflow; ++rank) {
    const auto kind = static_cast<FaultKind>(rank);
    report(sink, kind, suspected >> rank & 1, [&](FaultRecord& tally) {
      const auto tally_ids = [&](int64_t first, int64_t end, const int64_t (&indices)[kInFlight]) {
#pragma unroll
        for (int slot = 0; slot < kInFlight; ++slot) {
          if (first + slot >= end || !rows.rule.offends(indices[slot])) continue;
          tally.add({(first + slot) * rows.unit.elements, indices[slot], {0, 0}}, rows.unit.elements);
        }
      };
      crew.for_each_own_item(bags.offset_count, [&](int64_t bag, int64_t pack) {
        if (kind == kBadIndex && pack == 0) crew.for_each_own_turn(rows, bags, bag, tally_ids);
        if (kind == kBadOffset && leads && pack == 0 && bag < bags.offset_count) tally_offset(bags, bag, tally);
        if (kind <= kBadIndex || !leads || bag >= bags.count) return;
        if (kind != kOverflow) return tally_bag(rows, bags, kind, bag, pack * kCount, (pack + 1) * kCount, tally);
#pragma unroll 1
        for (int64_t position = position_of(bag, pack); position < position_of(bag, pack + 1); ++position) {
          const Bits result = load_bits(rows.dense + position * sizeof(T), sizeof(T));
          if (rows.finite.rejects(result)) tally.add({position, 0, result});
        }
      });
    });
  }
}

// Gives each item more lanes while the card is not full and an average bag has a turn for each.
// Neighbouring lanes still read a whole 32-byte sector, if a row has one.
int crew_width(const Bags& bags, const Packs& packs, int64_t pack_bytes) {
  const int64_t items = bags.offset_count * packs.per_row,
                turns = bags.ids / std::max<int64_t>(bags.count, 1) / kInFlight;
  const int64_t narrowest = std::min(packs.per_row, 32 / pack_bytes);
  int width = kLanes;
  while (width / 2 >= narrowest && kLanes / width * 2 <= turns && kLanes / width * items < tuning().bag_threads)
    width /= 2;
  return width;
}

template <class T, int kCount>
void start_bags(const Job& job, const Launch& launch) {
  const Problem rows = as_rows(job.problem);
  const Packs packs = Packs::of(rows, kCount);
  const Crew crew{packs, crew_width(job.bags, packs, kCount * sizeof(T))};
  const Action action = job.reduction.action;
  start(action == Action::kSum ? bag_kernel<T, kCount, true> : bag_kernel<T, kCount, false>, launch,
        ceil_div(job.bags.offset_count * packs.per_row, crew.width) * kLanes, 1, rows, job.bags, action == Action::kMax,
        job.args, crew, launch.sink);
}

}  // namespace

void reduce_bags(const Job& job, const Launch& launch) {
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (std::is_floating_point_v<Wide<T>>) {
      splits_into(job.problem, 16) ? start_bags<T, 16 / sizeof(T)>(job, launch) : start_bags<T, 1>(job, launch);
    }
  });
}

}  // namespace safeops::cuda
