// Scatter by sorting: embedding gradients, deterministic mode, other reductions, and dtypes with no atomic.
#include <utility>

#include "cuda/kernels.cuh"
#include "cuda/segments.cuh"
#include "cuda/sort.cuh"

namespace safeops::cuda {
namespace {

int64_t terms_after(int64_t terms) { return terms > kChunk ? 2 * ceil_div(terms, kChunk) : 0; }

// The plan of one call, and where its buffers lie in the workspace.
struct SortedPlan {
  Problem rows;
  KeySpace space;
  int key_bits = 1;
  size_t scratch_bytes;
  size_t bytes = 0;
  size_t keys[2], numbers[2], scratch;
  size_t level_keys[2] = {}, level_totals[2] = {};  // levels take turns with these

  explicit SortedPlan(const Job& job) : rows(fold(job.problem, row_width(job.problem))), space(key_space(rows)) {
    while (space.count >> key_bits) ++key_bits;  // `count` itself is the key of rows that go nowhere
    scratch_bytes = sort_scratch_bytes(rows.units, key_bits);
    for (size_t* buffer : {keys, keys + 1, numbers, numbers + 1}) *buffer = reserve(rows.units * 8);
    scratch = reserve(scratch_bytes);
    if (job.action == Action::kAssign) return;
    size_t wide_size = 0;
    with_number(job.dtype, [&](auto number) { wide_size = sizeof(Wide<typename decltype(number)::type>); });
    int64_t terms = rows.units;
    for (int turn = 0; turn < 2; ++turn) {
      terms = terms_after(terms);
      level_keys[turn] = reserve(terms * 8);
      level_totals[turn] = reserve(terms * rows.unit.elements * wide_size);
    }
  }

  size_t reserve(size_t size) { return std::exchange(bytes, bytes + ceil_div(size, 256) * 256); }

  Segments segments(int64_t elements_per_pack) const {
    return {space.bytes_per_key, static_cast<uint64_t>(space.count), Packs::of(rows, elements_per_pack)};
  }
};

template <class T>
T* buffer(char* workspace, size_t offset) {
  return reinterpret_cast<T*>(workspace + offset);
}

Level sort_rows(const SortedPlan& plan, const Launch& launch, char* workspace) {
  const auto pairs = [&](int which) {
    return Pairs{buffer<uint64_t>(workspace, plan.keys[which]), buffer<int64_t>(workspace, plan.numbers[which])};
  };
  Problem indices = plan.rows;
  indices.finite = {};
  indices.reports_indices &= !launch.sink.follows_scan;
  start(keys_kernel, launch, indices.units, kInFlight, indices, Divider::by(plan.space.bytes_per_key),
        static_cast<uint64_t>(plan.space.count), pairs(0).keys, pairs(0).values, launch.sink);
  const Pairs sorted = sort_pairs(pairs(0), pairs(1), indices.units, plan.key_bits, workspace + plan.scratch,
                                  plan.scratch_bytes, launch.stream);
  return {indices.units, sorted.keys, sorted.values, nullptr, nullptr, nullptr};
}

template <class T, int kCount>
void reduce_levels(const Job& job, const SortedPlan& plan, Level level, const Launch& launch, char* workspace) {
  const Segments segments = plan.segments(kCount);
  for (int depth = 0; level.terms > 0; ++depth) {
    const int64_t next_terms = terms_after(level.terms);
    if (next_terms > 0) {
      level.next_keys = buffer<uint64_t>(workspace, plan.level_keys[depth % 2]);
      level.next_totals = workspace + plan.level_totals[depth % 2];
    }
    const auto kernel = depth == 0 ? reduce_level_kernel<T, kCount, true> : reduce_level_kernel<T, kCount, false>;
    start(kernel, launch, ceil_div(level.terms, kChunk) * segments.packs.per_row, 1, plan.rows, job.reduction, segments,
          level, launch.sink);
    level = {next_terms, level.next_keys, nullptr, level.next_totals, nullptr, nullptr};
  }
}

}  // namespace

size_t sorted_workspace_bytes(const Job& job) { return SortedPlan(job).bytes; }

void scatter_sorted(const Job& job, const Launch& launch, char* workspace) {
  const SortedPlan plan(job);
  const Level level = sort_rows(plan, launch, workspace);
  if (job.action == Action::kAssign) {
    const Problem widest = fold_widest(job.problem);
    const Segments segments = plan.segments(widest.unit.elements);
    return with_word(widest.unit_bytes(), [&](auto word) {
      start(assign_last_kernel<typename decltype(word)::type>, launch, widest.units, 1, plan.rows, segments, level,
            launch.sink);
    });
  }
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (std::is_floating_point_v<Wide<T>>) {
      if (splits_into(job.problem, 16)) return reduce_levels<T, 16 / sizeof(T)>(job, plan, level, launch, workspace);
    }
    reduce_levels<T, 1>(job, plan, level, launch, workspace);
  });
}

}  // namespace safeops::cuda
