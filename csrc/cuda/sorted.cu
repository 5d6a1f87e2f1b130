// Scatter by sorting: embedding gradients, deterministic mode, and complex128, which no atomic fits.
#include <utility>

#include "cuda/kernels.cuh"
#include "cuda/segments.cuh"
#include "cuda/sort.cuh"

namespace safeops::cuda {
namespace {

// A level with no buffers yet.
Level level_of(int64_t terms, int64_t chunk_length) {
  Level level{};
  level.terms = terms;
  level.chunk_length = ceil_div(chunk_length, kInFlight) * kInFlight;
  level.chunks = ceil_div(terms, level.chunk_length);
  return level;
}

// The number of threads sets the length of a chunk, so small inputs still fill the card, and the
// totals of large ones take a bounded workspace. Neither the card nor the alignment has a say,
// since the length decides how sums round.
Level first_level(const Problem& rows) {
  const int64_t packs = rows.units * ceil_div(rows.unit_bytes(), 16);
  return level_of(rows.units, std::max(tuning().shortest_chunk, ceil_div(packs, tuning().sorted_threads)));
}

Level level_after(const Level& level) {
  return level_of(level.chunks > 1 ? 2 * level.chunks : 0, tuning().later_chunk);
}

// The plan of one call, and where its buffers lie in the workspace.
struct SortedPlan {
  Problem rows;
  KeySpace space;
  int key_bits = 1;
  size_t scratch_bytes;
  size_t bytes = 0;
  size_t keys[2], numbers[2], scratch;
  size_t level_keys[2] = {}, level_totals[2] = {};  // levels take turns with these

  explicit SortedPlan(const Job& job) : rows(as_rows(job.problem)), space(key_space(rows)) {
    while (space.count >> key_bits) ++key_bits;  // `count` itself is the key of rows that go nowhere
    scratch_bytes = sort_scratch_bytes(rows.units, key_bits);
    for (size_t* buffer : {keys, keys + 1, numbers, numbers + 1}) *buffer = reserve(rows.units * 8);
    scratch = reserve(scratch_bytes);
    if (job.action == Action::kAssign) return;
    size_t wide_size = 0;
    with_number(job.dtype, [&](auto number) { wide_size = sizeof(Wide<typename decltype(number)::type>); });
    Level level = first_level(rows);
    for (int turn = 0; turn < 2; ++turn) {
      level = level_after(level);
      level_keys[turn] = reserve(level.terms * 8);
      level_totals[turn] = reserve(level.terms * rows.unit.elements * wide_size);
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
  const Problem indices = indices_of(plan.rows, launch);
  start_iterator(keys_kernel, launch, indices, Divider::by(plan.space.bytes_per_key),
                 static_cast<uint64_t>(plan.space.count), pairs(0).keys, pairs(0).values);
  const Pairs sorted = sort_pairs(pairs(0), pairs(1), indices.units, plan.key_bits, workspace + plan.scratch,
                                  plan.scratch_bytes, launch.stream);
  Level level = first_level(plan.rows);
  level.keys = sorted.keys;
  level.rows = sorted.values;
  return level;
}

template <class T, int kCount, Combining kHow>
void reduce_levels(const Job& job, const SortedPlan& plan, Level level, const Launch& launch, char* workspace) {
  const Segments segments = plan.segments(kCount);
  for (int depth = 0; level.terms > 0; ++depth) {
    Level next = level_after(level);
    if (next.terms > 0) {
      next.keys = level.next_keys = buffer<uint64_t>(workspace, plan.level_keys[depth % 2]);
      next.totals = level.next_totals = workspace + plan.level_totals[depth % 2];
    }
    const auto kernel =
        depth == 0 ? reduce_level_kernel<T, kCount, kHow, true> : reduce_level_kernel<T, kCount, kHow, false>;
    start(kernel, launch, level.chunks * segments.packs.per_row, 1, plan.rows, job.reduction, segments, level,
          launch.sink);
    level = next;
  }
}

}  // namespace

size_t sorted_workspace_bytes(const Job& job) {
  const size_t ranked = ranked_workspace_bytes(job);
  return ranked > 0 ? ranked : SortedPlan(job).bytes;
}

void scatter_sorted(const Job& job, const Launch& launch, char* workspace) {
  if (ranked_workspace_bytes(job) > 0) return sum_ranked(job, launch, workspace);
  const SortedPlan plan(job);
  const Level level = sort_rows(plan, launch, workspace);
  if (job.action == Action::kAssign) {
    const Problem widest = vectorize_widest(job.problem);
    const Segments segments = plan.segments(widest.unit.elements);
    return with_word(widest.unit_bytes(), [&](auto word) {
      start(assign_last_kernel<typename decltype(word)::type>, launch, widest.units, 1, plan.rows, segments, level,
            launch.sink);
    });
  }
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (kIsRealFloat<T>) {
      constexpr int kCount = 16 / sizeof(T);
      const bool is_wide = splits_into(job.problem, 16);
      if (job.action == Action::kSum) {
        return is_wide ? reduce_levels<T, kCount, Combining::kSum>(job, plan, level, launch, workspace)
                       : reduce_levels<T, 1, Combining::kSum>(job, plan, level, launch, workspace);
      }
      if (is_wide) return reduce_levels<T, kCount, Combining::kAny>(job, plan, level, launch, workspace);
    }
    // Integers need no order, and so never get here.
    if constexpr (kHoldsFloats<T>) reduce_levels<T, 1, Combining::kAny>(job, plan, level, launch, workspace);
  });
}

}  // namespace safeops::cuda
