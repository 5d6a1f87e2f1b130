// Picks the kernel for a job, and turns its flags into an exact fault.
#include "cpu/api.h"
#include "cpu/kernels.h"

namespace safeops::cpu {
namespace {

Tally recount(const Problem& problem, Offence offence) {
  const Problem rows = fold(problem, row_width(problem));
  const int64_t tasks = reader_tasks(rows);
  Tally all;
  std::mutex mutex;
  parallel(tasks, [&](int64_t task) {
    Tally own;
    const int64_t end = split_point(rows.units, task + 1, tasks);
    for (int64_t unit = split_point(rows.units, task, tasks); unit < end; ++unit) {
      offence == kBadIndex ? tally_index(rows, unit, own) : tally_values(rows, unit, 0, rows.unit.elements, own);
    }
    const std::lock_guard lock(mutex);
    all.merge(own);
  });
  return all;
}

std::optional<Fault> diagnose(const Problem& problem, const Findings& findings) {
  const bool suspects[] = {findings.bad_index && problem.reports_indices, findings.bad_value};
  for (const Offence offence : {kBadIndex, kBadValue}) {
    if (!suspects[offence]) continue;
    if (const Tally tally = recount(problem, offence); tally.count > 0) return Fault{offence, tally, next_ticket()};
  }
  if (findings.overflow.count > 0) return Fault{kOverflow, findings.overflow, next_ticket()};
  return std::nullopt;
}

}  // namespace

std::optional<Fault> run(const Job& job) {
  const Problem& problem = job.problem;
  if (problem.units == 0) return std::nullopt;
  if (job.scans_first) {
    if (auto fault = diagnose(problem, move(problem, Action::kScan))) return fault;
  }
  const bool reduces = job.action == Action::kSum || job.action == Action::kProduct;
  return diagnose(problem, reduces ? reduce(job) : move(problem, job.action));
}

}  // namespace safeops::cpu
