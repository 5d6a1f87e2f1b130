// An ordered sum of a few thousand rows, in two launches: the gradient of a small batch's embedding.
//
// A row's place in sorted order is the number of rows that come before it, and with so few it is quicker
// to count them than to sort. Counting also tells each row where its run of equal keys begins and ends.
// So a short run can go to one thread for each pack and a long one to a block, with no later level.
// The order of additions depends on the indices alone, so results repeat bit for bit.
#include "cuda/kernels.cuh"
#include "cuda/terms.cuh"

namespace safeops::cuda {
namespace {

constexpr int kMostRows = 4096;
constexpr int kWarps = kThreads / kLanes;
// A block that shares a run has this many threads for each of kThreads / kSlices packs.
constexpr int kSlices = 32;
constexpr int kPacksPerBlock = kThreads / kSlices;

// One place of the sorted order.
struct Ranked {
  uint32_t key;
  uint32_t row;
  uint32_t begin, end;  // of its run
};

struct Counts {
  uint32_t below, up_to, before;  // smaller keys; equal ones too; equal ones only if their rows are earlier
};

// A block reads every key, and ranks kLanes rows. Each of its warps counts among a part of the keys.
// `rows` has no finiteness test.
__global__ __launch_bounds__(kThreads) void rank_kernel(const __grid_constant__ Iterator rows, const Divider to_key,
                                                        const uint32_t no_key, Ranked* ranked,
                                                        const __grid_constant__ Sink sink) {
  __shared__ uint32_t keys[kMostRows];
  __shared__ Counts of_warps[kWarps][kLanes];
  const bool writes_nothing = scan_faulted(sink);
  for_each_batch(rows, threadIdx.x, kThreads, [&](const Batch& batch) {
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      if (!batch.exists[slot]) continue;
      keys[batch.units[slot]] = batch.is_selected[slot] && !writes_nothing ? to_key.divide(batch.table[slot]) : no_key;
    }
  });
  __syncthreads();  // every key is written before any is read

  const uint32_t count = rows.units, row = blockIdx.x * kLanes + own_lane(), warp = threadIdx.x / kLanes;
  const uint32_t key = keys[row < count ? row : 0];
  Counts counts{};
#pragma unroll 8
  for (uint32_t other = warp; other < count; other += kWarps) {
    const uint32_t other_key = keys[other];
    counts.below += other_key < key;
    counts.up_to += other_key <= key;
    counts.before += other_key < key + (other < row);
  }
  of_warps[warp][own_lane()] = counts;
  __syncthreads();  // and so is every count
  if (warp == 0 && row < count) {
    for (int other = 1; other < kWarps; ++other) {
      const Counts more = of_warps[other][own_lane()];
      counts = {counts.below + more.below, counts.up_to + more.up_to, counts.before + more.before};
    }
    store_whole(reinterpret_cast<char*>(ranked + counts.before), Ranked{key, row, counts.below, counts.up_to});
  }
  visit(rows, sink, [](const Batch&) { return uint64_t{0}; });
}

// What one thread adds up: places `first`, `first + step` and so on, before `end`.
struct Partition {
  uint32_t key, first, step, end;
  int64_t pack;
  bool is_of_a_long_run;
  bool finishes;
};

// A task is a block's work. The first ones each look for a long run at one multiple of `long_run`, for
// kPacksPerBlock packs. In the others, each thread looks for a short run at one place, for one pack.
struct Runs {
  const Ranked* ranked;
  uint32_t count, no_key, long_run;
  int64_t bytes_per_key;
  Packs packs, groups;
  int64_t long_tasks, tasks;

  // If the indices change while they are ranked, a place may be left unwritten. So nothing in one is trusted.
  __device__ __forceinline__ uint32_t row_at(uint32_t place) const {
    const uint32_t row = ranked[place].row;
    return row < count ? row : 0;
  }

  // Every thread of the block calls body(partition) as often, and with the same `is_of_a_long_run`.
  template <class Body>
  __device__ __forceinline__ void for_each_own_partition(const Body& body) const {
#pragma unroll 1
    for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x) {
      const bool is_long = task < long_tasks;
      const Packs& across = is_long ? groups : packs;
      const int64_t item = is_long ? task : (task - long_tasks) * kThreads + threadIdx.x;
      const int64_t outer = across.by_per_row.divide(item), inner = item - outer * across.per_row;
      const uint32_t place = is_long ? outer * long_run : outer;
      const auto run = load_whole<Ranked>(reinterpret_cast<const char*>(ranked + (place < count ? place : 0)));
      const bool is_found = place < count && run.key < no_key && run.end <= count &&
                            (run.end - run.begin > long_run) == is_long && run.begin <= place &&
                            place - run.begin < (is_long ? long_run : 1);
      if (is_long && !is_found) continue;
      const uint32_t slice = is_long ? threadIdx.x / kPacksPerBlock : 0;
      const int64_t pack = is_long ? inner * kPacksPerBlock + threadIdx.x % kPacksPerBlock : inner;
      const bool works = is_found && pack < packs.per_row;
      body(Partition{run.key, run.begin + slice, is_long ? kSlices : 1u, works ? run.end : 0, pack, is_long,
                     works && slice == 0});
    }
  }
};

// Room for the widest total, of eight floats. One array serves every instantiation.
__device__ __forceinline__ char* shared_total(int thread) {
  __shared__ uint4 totals[kThreads][2];
  return reinterpret_cast<char*>(totals[thread]);
}

template <class T, int kCount>
__global__ __launch_bounds__(kThreads,
                             kCount > 4 ? 2 : 3) void sum_runs_kernel(const __grid_constant__ Problem rows,
                                                                      const __grid_constant__ Reduction reduction,
                                                                      const __grid_constant__ Runs runs,
                                                                      const __grid_constant__ Sink sink) {
  using Own = Columns<T, kCount, Combining::kSum>;
  using Total = typename Own::Total;
  uint64_t seen = 0;
  runs.for_each_own_partition([&](const Partition& partition) {
    const Own columns{rows, reduction, runs.bytes_per_key, partition.pack};
    const auto before = partition.finishes ? columns.destination(partition.key) : typename Own::Stored{};
    Total total = columns.identity();
#pragma unroll 1
    for (uint32_t first = partition.first; first < partition.end; first += kInFlight * partition.step) {
      int64_t numbers[kInFlight];
      bool is_wanted[kInFlight];
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        is_wanted[slot] = first + slot * partition.step < partition.end;
        numbers[slot] = runs.row_at(is_wanted[slot] ? first + slot * partition.step : first);
      }
      typename Own::Term terms[kInFlight];
      columns.load_terms(numbers, is_wanted, terms);
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) {
        seen |= rows.finite.marks(terms[slot].values);
        if (is_wanted[slot]) columns.absorb(total, terms[slot]);
      }
    }
    if (partition.is_of_a_long_run) {
      store_whole(shared_total(threadIdx.x), total);
      __syncthreads();  // every slice's total is written before any is read
#pragma unroll 4
      for (int slice = 1; partition.finishes && slice < kSlices; ++slice) {
        columns.absorb(total, load_whole<Total>(shared_total(slice * kPacksPerBlock + threadIdx.x)));
      }
      __syncthreads();  // and read before the next task writes it
    }
    if (partition.finishes && columns.finish(partition.key, before, total))
      columns.report_finished(sink, partition.key, before);
  });
  report(sink, kBadValue, rows.finite.fails(seen), [&](FaultRecord& tally) {
    runs.for_each_own_partition([&](const Partition& partition) {
#pragma unroll 1
      for (uint32_t place = partition.first; place < partition.end; place += partition.step) {
        Own{rows, reduction, runs.bytes_per_key, partition.pack}.tally_term(runs.row_at(place), tally);
      }
    });
  });
}

template <class T, int kCount>
void start_runs(const Job& job, const Problem& rows, Runs runs, const Launch& launch) {
  runs.packs = Packs::of(rows, kCount);
  const int64_t groups = ceil_div(runs.packs.per_row, kPacksPerBlock);
  runs.groups = {groups, Divider::by(groups)};
  runs.long_tasks = runs.count > runs.long_run ? ceil_div(runs.count, runs.long_run) * groups : 0;
  runs.tasks = runs.long_tasks + ceil_div(runs.count * runs.packs.per_row, kThreads);
  start(sum_runs_kernel<T, kCount>, launch, runs.tasks * kThreads, 1, rows, job.reduction, runs, launch.sink);
}

}  // namespace

size_t ranked_workspace_bytes(const Job& job) {
  if (job.action != Action::kSum || !is_real_float(job.dtype)) return 0;
  const Problem rows = as_rows(job.problem);
  const bool suits =
      rows.units <= std::min<int64_t>(tuning().ranked_rows, kMostRows) && key_space(rows).count < UINT32_MAX;
  return suits ? rows.units * sizeof(Ranked) : 0;
}

void sum_ranked(const Job& job, const Launch& launch, char* workspace) {
  const Problem rows = as_rows(job.problem);
  const KeySpace space = key_space(rows);
  Ranked* const ranked = reinterpret_cast<Ranked*>(workspace);
  Runs runs{};
  runs.ranked = ranked;
  runs.count = rows.units;
  runs.no_key = space.count;
  runs.long_run = tuning().long_run;
  runs.bytes_per_key = space.bytes_per_key;

  const Iterator iter = Iterator::over(indices_of(rows, launch), ceil_div(rows.units, kLanes));
  start_blocks(rank_kernel, launch, iter.blocks, iter, Divider::by(space.bytes_per_key), runs.no_key, ranked,
               launch.sink);
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (kIsRealFloat<T>) {
      splits_into(job.problem, 16) ? start_runs<T, 16 / sizeof(T)>(job, rows, runs, launch)
                                   : start_runs<T, 1>(job, rows, runs, launch);
    }
  });
}

}  // namespace safeops::cuda
