// embedding_bag.
#include "core/bags.h"
#include "cuda/kernels.cuh"
#include "cuda/walk.cuh"

namespace safeops::cuda {
namespace {

struct Suspicions {
  bool bad_offset = false;
  bool bad_index = false;
  uint64_t values = 0;  // finiteness marks
  uint64_t scales = 0;
};

template <class T, int kCount>
__device__ __forceinline__ Pack<T, kCount> reduce_bag(const Problem& rows, const Bags& bags, bool is_max, int64_t bag,
                                                      int64_t pack, Suspicions& suspicions) {
  const char* const table = rows.table + pack * kCount * rows.unit.stride.table;
  const int64_t end = bags.begin(bag + 1);
  Pack<Wide<T>, kCount> totals;
#pragma unroll
  for (Wide<T>& total : totals.values) total = is_max ? -INFINITY : 0;
  int64_t members = 0;
#pragma unroll 1
  for (int64_t first = bags.begin(bag); first < end; first += kInFlight) {
    int64_t indices[kInFlight];
    bool is_member[kInFlight];
    Pack<T, kCount> terms[kInFlight];
    T scales[kInFlight];
    // Past the end, read the first id again rather than branch.
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot)
      indices[slot] = rows.locate(first + slot < end ? first + slot : first).index;
#pragma unroll
    for (int64_t& index : indices) index = rows.index.at(index);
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
        totals.values[i] = is_max ? extreme(total, term, true, true) : total + widen(scales[slot]) * term;
      }
    }
  }
  Pack<T, kCount> results;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    results.values[i] = narrow<T>(members == 0 ? 0 : bags.is_mean ? totals.values[i] / members : totals.values[i]);
  }
  return results;
}

// A thread owns kCount columns of one bag, and keeps their totals in float32 or wider.
template <class T, int kCount>
__global__ __launch_bounds__(kThreads, 2) void bag_kernel(const __grid_constant__ Problem rows,
                                                          const __grid_constant__ Bags bags, const bool is_max,
                                                          const Packs packs, const __grid_constant__ Sink sink) {
  Suspicions suspicions;
  uint64_t results_seen = 0;
  const auto position_of = [&](int64_t bag, int64_t pack) { return (bag * packs.per_row + pack) * kCount; };
  for_each_own_pack(packs, bags.offset_count, [&](int64_t bag, int64_t pack) {
    if (pack == 0) suspicions.bad_offset |= bags.offends(bag);
    if (bag == bags.count) return;
    const auto results = reduce_bag<T, kCount>(rows, bags, is_max, bag, pack, suspicions);
    results_seen |= rows.finite.marks(results);
    store_whole(rows.dense + position_of(bag, pack) * sizeof(T), results);
  });

  report(sink, kBadOffset, suspicions.bad_offset && rows.reports_indices, [&](Tally& tally) {
    for_each_own_pack(packs, bags.offset_count, [&](int64_t bag, int64_t pack) {
      if (pack == 0) tally_offset(bags, bag, tally);
    });
  });
  // Only bad offsets make bags overlap, and they outrank whatever is then counted twice.
#pragma unroll 1
  for (int rank = kBadIndex; rank <= kOverflow; ++rank) {
    const auto offence = static_cast<Offence>(rank);
    const uint64_t seen = offence == kBadValue   ? suspicions.values
                          : offence == kBadScale ? suspicions.scales
                                                 : results_seen;
    const bool is_suspect =
        offence == kBadIndex ? suspicions.bad_index && rows.reports_indices : rows.finite.fails(seen);
    report(sink, offence, is_suspect, [&](Tally& tally) {
      for_each_own_pack(packs, bags.count, [&](int64_t bag, int64_t pack) {
        if (offence != kOverflow) return tally_bag(rows, bags, offence, bag, pack * kCount, (pack + 1) * kCount, tally);
#pragma unroll 1
        for (int64_t position = position_of(bag, pack); position < position_of(bag, pack + 1); ++position) {
          const Bits result = load_bits(rows.dense + position * sizeof(T), sizeof(T));
          if (rows.finite.rejects(result)) tally.add({position, 0, result});
        }
      });
    });
  }
}

template <class T, int kCount>
void start_bags(const Job& job, const Launch& launch) {
  const Problem rows = fold(job.problem, row_width(job.problem));
  const Packs packs = Packs::of(rows, kCount);
  start(bag_kernel<T, kCount>, launch, job.bags.offset_count * packs.per_row, 1, rows, job.bags,
        job.reduction.action == Action::kMax, packs, launch.sink);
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
