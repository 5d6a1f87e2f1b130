// Picks the kernel for a job, and turns its flags into an exact fault.
#include "core/bags.h"
#include "cpu/api.h"
#include "cpu/kernels.h"

namespace safeops::cpu {
namespace {

// Merges look(item, tally) over [0, items).
template <class Look>
Tally tally_each(int64_t items, int64_t tasks, const Look& look) {
  Tally all;
  std::mutex mutex;
  parallel(tasks, [&](int64_t task) {
    Tally own;
    const int64_t end = split_point(items, task + 1, tasks);
    for (int64_t item = split_point(items, task, tasks); item < end; ++item) look(item, own);
    const std::lock_guard lock(mutex);
    all.merge(own);
  });
  return all;
}

Tally recount(const Job& job, Offence offence) {
  const Bags& bags = job.bags;
  if (offence == kBadOffset) {
    return tally_each(bags.offset_count, 1, [&](int64_t bag, Tally& tally) { tally_offset(bags, bag, tally); });
  }
  const Problem rows = fold(job.problem, row_width(job.problem));
  const bool has_bags = job.action == Action::kBag;
  if (offence == kBadIndex && !has_bags) return tally_indices(rows);
  return tally_each(has_bags ? bags.count : rows.units, reader_tasks(rows), [&](int64_t item, Tally& tally) {
    if (has_bags) return tally_bag(rows, bags, offence, item, 0, rows.unit.elements, tally);
    tally_values(rows, item, 0, rows.unit.elements, tally);
  });
}

std::optional<Fault> diagnose(const Job& job, const Findings& findings) {
  const bool reports_indices = job.problem.reports_indices;
  const std::pair<Offence, bool> suspicions[] = {{kBadOffset, job.action == Action::kBag && reports_indices},
                                                 {kBadIndex, findings.bad_index && reports_indices},
                                                 {kBadValue, findings.bad_value},
                                                 {kBadScale, findings.bad_value && job.bags.scales}};
  for (const auto& [offence, is_suspected] : suspicions) {
    if (!is_suspected) continue;
    if (const Tally tally = recount(job, offence); tally.count > 0)
      return Fault{offence, tally, next_sequence_number()};
  }
  if (findings.overflow.count > 0) return Fault{kOverflow, findings.overflow, next_sequence_number()};
  return std::nullopt;
}

Findings reduce(const Job& job) {
  const Problem rows = fold(job.problem, row_width(job.problem));
  bool is_wide = false;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    is_wide = std::is_same_v<T, Wide<T>>;
  });
  if (is_wide) return reduce_in_place(job, rows);
  return suits_float32_copy(job, rows) ? reduce_in_float32_copy(job, rows) : reduce_sorted(job, rows);
}

Findings run_kernel(const Job& job) {
  if (job.action == Action::kBag) return reduce_bags(job);
  if (job.action == Action::kSanitize) return sanitize(job);
  return reduces(job.action) ? reduce(job) : move(job.problem, job.action);
}

}  // namespace

std::optional<Fault> run(const Job& job) {
  if (job.is_empty()) return std::nullopt;
  if (job.scans_first) {
    if (auto fault = diagnose(job, move(job.problem, Action::kScan))) return fault;
  }
  return diagnose(job, run_kernel(job));
}

}  // namespace safeops::cpu
