// A vectorised look at each stretch of a tensor, and an exact one only where that finds something.
#include <mutex>

#include "cpu/api.h"
#include "cpu/platform.h"
#include "cpu/rows.h"

namespace safeops::cpu {
namespace {

constexpr int64_t kStretch = 2048;

__attribute__((noinline)) void look_at_each(const CensusJob& job, int64_t begin, int64_t end, CensusTally& tally) {
  for (int64_t step = begin; step < end; ++step) tally.look(job, step);
}

CensusTally tally_steps(const CensusJob& job, int64_t begin, int64_t end) {
  CensusTally tally;
  const int64_t line = job.is_dense ? job.elements : job.axes[0].size, stride = job.axes[0].strides[CensusJob::kOwn];
  with_word(job.element_size, [&](auto word) {
    with_simd([&] {
      for (int64_t step = begin, count; step < end; step += count) {
        count = std::min({kStretch, end - step, job.is_dense ? line : line - step % line});
        const uint64_t seen = marks_of<typename decltype(word)::type>(job.finite, job.element(step), count, stride);
        if (job.finite.fails(seen)) look_at_each(job, step, step + count, tally);
      }
    });
  });
  return tally;
}

}  // namespace

Census take_census(const CensusJob& job) {
  Census census{};
  std::mutex mutex;
  const int64_t tasks = std::min(task_count(job.elements * job.element_size), job.elements);
  parallel(tasks, [&](int64_t task) {
    const CensusTally tally =
        tally_steps(job, split_point(job.elements, task, tasks), split_point(job.elements, task + 1, tasks));
    Census::Kind* kind = census.kinds;
    for (const KindTally& own : {tally.nan, tally.plus, tally.minus}) {
      if (own.count > 0) {
        const std::lock_guard lock(mutex);
        kind->count += own.count;
        own.merge_into(*kind, job, [](Census::Word& word, Census::Word value) { word = std::max(word, value); });
      }
      ++kind;
    }
  });
  return census;
}

}  // namespace safeops::cpu
