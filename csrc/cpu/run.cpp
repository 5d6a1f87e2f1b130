// Picks the kernel for a job, and turns its flags into an exact fault.
#include "core/bags.h"
#include "cpu/api.h"
#include "cpu/kernels.h"

namespace safeops::cpu {
namespace {

FaultRecord recount(const Job& job, FaultKind kind) {
  const Bags& bags = job.bags;
  if (kind == kBadOffset) {
    return tally_each(bags.offset_count, 1, [&](int64_t bag, FaultRecord& tally) { tally_offset(bags, bag, tally); });
  }
  const Problem rows = as_rows(job.problem);
  const bool has_bags = job.action == Action::kBag;
  if (kind == kBadIndex && !has_bags) return tally_indices(rows);
  return tally_each(has_bags ? bags.count : rows.units, reader_tasks(rows), [&](int64_t item, FaultRecord& tally) {
    if (has_bags) return tally_bag(rows, bags, kind, item, 0, rows.unit.elements, tally);
    tally_values(rows, item, 0, rows.unit.elements, tally);
  });
}

bool has_bad_offset(const Bags& bags) {
  return with_simd([bags] {
    int64_t descents = 0;
    const auto count_descents = [&](auto offset_type) {
      using Offset = typename decltype(offset_type)::type;
      const auto at = [&](int64_t bag) { return load<Offset>(bags.offsets.data + bag * sizeof(Offset)); };
      for (int64_t bag = 1; bag < bags.offset_count; ++bag) descents += at(bag) < at(bag - 1);
    };
    bags.offsets.is_64_bit ? count_descents(Type<int64_t>{}) : count_descents(Type<int32_t>{});
    // Offsets that never decrease lie between their first and their last.
    return descents > 0 || bags.offends(0) || bags.offends(bags.offset_count - 1);
  });
}

std::optional<Fault> diagnose(const Job& job, const FaultFlags& flags) {
  const bool reports_indices = job.problem.reports_indices;
  const std::pair<FaultKind, bool> suspicions[] = {
      {kBadOffset, job.action == Action::kBag && reports_indices && has_bad_offset(job.bags)},
      {kBadIndex, flags.bad_index && reports_indices},
      {kBadValue, flags.bad_value},
      {kBadScale, flags.bad_value && job.bags.scales}};
  for (const auto& [kind, is_suspected] : suspicions) {
    if (!is_suspected) continue;
    if (const FaultRecord tally = recount(job, kind); tally.count > 0)
      return Fault{kind, tally, next_sequence_number()};
  }
  if (flags.overflow.count > 0) return Fault{kOverflow, flags.overflow, next_sequence_number()};
  return std::nullopt;
}

FaultFlags combine_terms(const Job& job, const Problem& rows) {
  if (job.args.data) return reduce_with_args(job, rows);
  if (rows.shared.numbers) return reduce_sorted(job, rows);
  bool is_wide = false;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    is_wide = std::is_same_v<T, Wide<T>>;
  });
  if (is_wide) return reduce_in_place(job, rows);
  return suits_float32_copy(job, rows) ? reduce_in_float32_copy(job, rows) : reduce_sorted(job, rows);
}

FaultFlags reduce(const Job& job) {
  const Problem rows = as_rows(job.problem);
  if (!job.starts_afresh && job.divisor == Divisor::kNone) return combine_terms(job, rows);
  const CountedRows counted(job, rows);
  if (job.starts_afresh) counted.reset();
  const FaultFlags flags = combine_terms(job, rows);
  if (job.divisor != Divisor::kNone) counted.divide();
  return flags;
}

FaultFlags fill(const Job& job) {
  Problem problem = job.problem;
  problem.dense = reinterpret_cast<char*>(const_cast<Bits*>(&job.constant));
  return move(problem, Action::kAssign);
}

FaultFlags run_kernel(const Job& job) {
  switch (job.action) {
    case Action::kScan:
    case Action::kAssign:
    case Action::kGather: return move(job.problem, job.action);
    case Action::kFill: return fill(job);
    case Action::kSpread: return spread(job), FaultFlags{};
    case Action::kSanitize: return sanitize(job);
    case Action::kBag: return reduce_bags(job);
    case Action::kDivide: return CountedRows(job).divide(), FaultFlags{};
    case Action::kLoss: throw std::logic_error("safeops: on the CPU, a loss is stock's to compute");
    default: return reduce(job);
  }
}

}  // namespace

std::optional<Fault> run(const Job& job) {
  if (job.is_empty()) return std::nullopt;
  if (job.action == Action::kTask) return run_task(job);
  if (job.scans_first) {
    if (auto fault = diagnose(job, move(job.problem, Action::kScan))) return fault;
  }
  return diagnose(job, run_kernel(job));
}

}  // namespace safeops::cpu
