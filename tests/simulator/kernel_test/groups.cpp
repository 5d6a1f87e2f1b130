// The passes before and after a reduction by group: fills, counts and divisions, formulas, and positions of extremes.
#include "harness.h"

namespace kernel_test {
namespace {

// Sends `count` rows of terms to a table: by an index for each row, or one for each element.
struct Groups {
  Groups(int64_t rows, int64_t count, int64_t width, bool by_element, Plant plant, bool is_unique = false)
      : rows(rows),
        count(count),
        width(width),
        per_index(by_element ? 1 : width),
        index(drawn(plant, is_unique)),
        device_index(index_dtype, index, {count, width / per_index}) {}

  Indices drawn(Plant plant, bool is_unique) const {
    Indices values = skewed_indices(count * width / per_index, rows);
    for (size_t i = 0; is_unique && i < values.size(); ++i) values[i] = rows - 1 - i * per_index / width;
    if (plant == Plant::kIndices) plant_bad_indices(values, rows, index_dtype);
    return values;
  }

  Request request(Action action, Dtype dtype, const DeviceTensor& table, const View& dense) const {
    const View view{device_index.data(), 2, sizes, index_strides, device_index.element_size()};
    return {action, dtype, table.view(), view, dense, 0, kByElement};
  }

  // Calls body(position of a term, position in the table) for each valid index, and returns the bad ones.
  template <class Body>
  Offenders for_each_term(const Body& body) const {
    Offenders offenders;
    for (int64_t at = 0; at < count * width; ++at) {
      const int64_t row = index[at / per_index];
      row < 0 || row >= rows ? offenders.note(kBadIndex, at, row) : void(body(at, row * width + at % width));
    }
    return offenders;
  }

  int64_t rows, count, width, per_index;
  int64_t sizes[2] = {count, width}, index_strides[2] = {width / per_index, per_index == 1};
  Dtype index_dtype = any_index_dtype();
  Indices index;
  DeviceTensor device_index;
};

void compare_fill(Dtype dtype, const Groups& groups, bool scans_first) {
  const Numbers before = whole_numbers(groups.rows * groups.width);
  const DeviceTensor table(dtype, before, {groups.rows, groups.width});
  const int64_t strides[] = {0, 0};
  Request request =
      groups.request(Action::kFill, dtype, table, {nullptr, 2, groups.sizes, strides, table.element_size()});
  request.finite = Finite::kOff;
  request.scans_first = scans_first;
  Job job = plan(request);
  job.constant = dtype == Dtype::kFloat    ? bits_of(-7.0f)
                 : dtype == Dtype::kDouble ? bits_of(-7.0)
                                           : bits_of(narrow<BFloat16>(-7));
  const std::optional<Fault> fault = run_job(job);

  Numbers after = before;
  const Offenders offenders = groups.for_each_term([&](int64_t, int64_t cell) { after[cell] = -7; });
  EXPECT(table.holds(scans_first && offenders.any() ? before : after));
  EXPECT(offenders.match(fault));
}

double quotient(Dtype dtype, double sum, int64_t count) {
  return dtype == Dtype::kInt32 ? std::floor(sum / count) : sum / count;
}

void compare_mean(Dtype dtype, const Groups& groups, bool includes_self, bool is_ordered, bool scans_first) {
  const Numbers before = whole_numbers(groups.rows * groups.width), terms = whole_numbers(groups.count * groups.width);
  const DeviceTensor table(dtype, before, {groups.rows, groups.width}),
      dense(dtype, terms, {groups.count, groups.width});
  Request request = groups.request(Action::kSum, dtype, table, dense.view());
  request.divisor = includes_self ? Divisor::kTermsAndSelf : Divisor::kTerms;
  request.starts_afresh = !includes_self;
  request.is_ordered = is_ordered;
  request.scans_first = scans_first;
  const std::optional<Fault> fault = run_job(plan(request));

  Numbers after = before;
  Indices counts(after.size());
  const Offenders offenders = groups.for_each_term([&](int64_t at, int64_t cell) {
    if (counts[cell]++ == 0 && !includes_self) after[cell] = 0;
    after[cell] += terms[at];
  });
  for (size_t cell = 0; cell < after.size(); ++cell) {
    if (counts[cell] > 0) after[cell] = quotient(dtype, after[cell], counts[cell] + includes_self);
  }
  EXPECT(table.holds(scans_first && offenders.any() ? before : after));
  EXPECT(offenders.match(fault));
}

void compare_division(Dtype dtype, int64_t rows, int64_t width, bool includes_self, bool is_in_place) {
  Numbers sums = whole_numbers(rows * width, -99, 99);
  const Numbers counts = whole_numbers(rows, 0, 3);
  const DeviceTensor table(dtype, sums, {rows, width}), device_counts(Dtype::kInt64, counts, {rows});
  const DeviceTensor fresh(dtype, {rows, width}), &out = is_in_place ? table : fresh;
  const Divisor divisor = includes_self ? Divisor::kTermsAndSelf : Divisor::kTerms;
  EXPECT(!run_job(plan_division(out.view(), table.view(), dtype, true, device_counts.view(), divisor)));
  EXPECT(is_in_place || table.holds(sums));
  for (int64_t at = 0; at < rows * width; ++at) {
    if (counts[at / width] > 0) sums[at] = quotient(dtype, sums[at], counts[at / width] + includes_self);
  }
  EXPECT(out.holds(sums));
}

// It reports nothing: the reduction before it has.
void compare_spread(Dtype dtype, const Groups& groups, Spread::Formula formula, bool is_in_place) {
  const int64_t total = groups.count * groups.width;
  const Indices sizes{groups.count, groups.width};
  const Numbers values = whole_numbers(groups.rows * groups.width, 1, 3), a = whole_numbers(total),
                b = whole_numbers(total);
  const DeviceTensor table(dtype, values, {groups.rows, groups.width}), first(dtype, a, sizes), second(dtype, b, sizes);
  const DeviceTensor fresh(dtype, sizes), &out = is_in_place ? first : fresh;
  Job job = plan(groups.request(Action::kGather, dtype, table, out.view()));
  job.action = Action::kSpread;
  job.spread = {formula, first.data(), second.data()};
  EXPECT(!run_job(job));

  Numbers results(total);
  groups.for_each_term([&](int64_t at, int64_t cell) {
    const double x = values[cell];
    switch (formula) {
      case Spread::kDifference: return results[at] = a[at] - x;
      case Spread::kProduct: return results[at] = a[at] * x;
      case Spread::kQuotient: return results[at] = a[at] / x;
      case Spread::kEquality: return results[at] = a[at] == x;
      case Spread::kLessProduct: return results[at] = a[at] - b[at] * x;
    }
    throw std::runtime_error("the test has no such formula");
  });
  EXPECT(out.holds(results));
}

// Ties go to the first term, and a term that is no better than where its group started has no place.
void compare_extremes(Dtype dtype, const Groups& groups, bool is_max, bool is_ordered) {
  const double start = is_max ? -INFINITY : INFINITY;
  Numbers terms = whole_numbers(groups.count * groups.width), results(groups.rows * groups.width, start);
  Numbers places(results.size(), groups.count);
  for (double& term : terms) term = term == 0 ? start : term;
  const Indices sizes{groups.rows, groups.width};
  const DeviceTensor table(dtype, results, sizes), args(Dtype::kInt64, places, sizes);
  const DeviceTensor dense(dtype, terms, {groups.count, groups.width});
  Request request = groups.request(is_max ? Action::kMax : Action::kMin, dtype, table, dense.view());
  request.finite = Finite::kNan;
  request.is_ordered = is_ordered;
  Job job = plan(request);
  job.args = {args.data(), groups.count, Divider::by(groups.width * dense.element_size()), Divider::by(groups.count)};
  const std::optional<Fault> fault = run_job(job);

  const Offenders offenders = groups.for_each_term([&](int64_t at, int64_t cell) {
    if (is_max ? terms[at] <= results[cell] : terms[at] >= results[cell]) return;
    results[cell] = terms[at];
    places[cell] = at / groups.width;
  });
  EXPECT(table.holds(results));
  EXPECT(args.holds(places));
  EXPECT(offenders.match(fault));
}

void compare_all(Dtype dtype, int64_t count, int64_t width, bool by_element, Plant plant) {
  const auto groups = [&](int64_t rows, bool stores_plainly = false) {
    // A fill stores once for each index, so the race detector gets none that repeats.
    const bool is_unique = stores_plainly && kDetectsRaces;
    return Groups(is_unique ? std::max(rows, count) : rows, count, width, by_element, plant, is_unique);
  };
  for (const bool flag : {false, true}) {
    // With the more rows, the terms are counted in a hash table.
    for (const int64_t rows : {int64_t{10}, 6 * count})
      compare_mean(dtype, groups(rows, !flag), flag, below(2), below(2));
    for (const bool is_in_place : {false, true}) compare_division(dtype, count, width, flag, is_in_place);
    if (dtype == Dtype::kInt32) continue;
    compare_fill(dtype, groups(10, true), flag);
    compare_extremes(dtype, groups(count / 4 * 2), flag, below(2));
  }
  if (dtype == Dtype::kInt32) return;
  for (const auto formula :
       {Spread::kDifference, Spread::kProduct, Spread::kQuotient, Spread::kEquality, Spread::kLessProduct}) {
    compare_spread(dtype, groups(10), formula, below(2));
  }
}

}  // namespace

void test_groups() {
  for (const Dtype dtype : {Dtype::kFloat, Dtype::kBFloat16, Dtype::kDouble, Dtype::kInt32}) {
    for (const auto& [width, by_element] : {std::pair{1, false}, {3, false}, {8, false}, {3, true}}) {
      for (const Plant plant : {Plant::kNothing, Plant::kIndices}) {
        begin_case(below(2) ? "" : "narrow_iterator_units=0,ranked_rows=0", "dtype, width, by element, plant", dtype,
                   width, by_element, plant);
        compare_all(dtype, 70, width, by_element, plant);
      }
    }
  }
  begin_case("blocks_per_multiprocessor=2", "a grid that strides");
  compare_all(Dtype::kFloat, 1100, 2, true, Plant::kIndices);
}

}  // namespace kernel_test
