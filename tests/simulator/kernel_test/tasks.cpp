// Every task: see Note [Tasks].
#include "core/tasks.h"

#include "harness.h"

namespace kernel_test {
namespace {

// x[rows[:, None], :, columns], where x is 5 x 3 x 7. With `steps`, its dimensions lie in memory in reverse.
void compare_subscripts(int64_t count, bool steps, Plant plant, int bad_part, int64_t value_count) {
  constexpr int64_t kSizes[] = {5, 3, 7}, kWeights[] = {21, 7, 1}, kSteps[] = {1, 5, 15}, kColumns = 4;
  Indices rows(count), columns(kColumns);
  for (int64_t& row : rows) row = below(10) - 5;
  for (int64_t& column : columns) column = below(14) - 7;
  if (plant == Plant::kIndices && bad_part == 0) plant_bad_indices(rows, 5, Dtype::kInt64);
  if (plant == Plant::kIndices) plant_bad_indices(columns, 7, Dtype::kInt32);
  Numbers values = whole_numbers(value_count);
  if (plant == Plant::kValues) values[below(value_count)] = values.back() = INFINITY;

  const DeviceTensor device_rows(Dtype::kInt64, rows, {count}), device_columns(Dtype::kInt32, columns, {kColumns});
  const DeviceTensor flat(Dtype::kInt64, {count, kColumns, 3}), device_values(Dtype::kFloat, values, {value_count});
  Subscripts task{};
  task.items = task.count = count * kColumns * 3;
  task.part_count = task.rank = 3;
  const IndexArray arrays[] = {device_rows.as_indices(), {}, device_columns.as_indices()};
  for (int part = 0; part < 3; ++part) {
    task.parts[part] = {arrays[part], {kSizes[part], -1, false, kSizes[part]}, kWeights[part]};
    if (steps) task.steps.axes[task.steps.rank++] = {kWeights[part], kSteps[part], Divider::by(kWeights[part])};
  }
  task.axes[0] = {3, Divider::by(3), {0, 1, 0}};
  task.axes[1] = {kColumns, Divider::by(kColumns), {0, 0, 4}};
  task.axes[2] = {count, Divider::by(count), {8, 0, 0}};
  task.reports = true;
  task.flat = flat.data();
  task.values = plan_value_scan(device_values.view(), Dtype::kFloat, Finite::kAll).problem;
  Job job = plan_task(&task, task.items, 48, true);
  job.scans_first = true;
  const std::optional<Fault> fault = run_job(job);

  Offenders offenders;
  Numbers expected;
  for (int64_t at = 0; at < task.count; ++at) {
    const int64_t parts[] = {rows[at / 3 / kColumns], at % 3, columns[at / 3 % kColumns]};
    int64_t place = 0;
    for (int part = 0; part < 3; ++part) {
      const bool is_bad = parts[part] < -kSizes[part] || parts[part] >= kSizes[part];
      if (is_bad) offenders.note(static_cast<FaultKind>(kBadIndex + part), at, parts[part]);
      const int64_t stride = steps ? kSteps[part] : kWeights[part];
      place = is_bad || place < 0 ? -1 : place + (parts[part] + kSizes[part]) % kSizes[part] * stride;
    }
    expected.push_back(place);
  }
  for (int64_t at = 0; at < value_count; ++at) {
    if (std::isinf(values[at])) offenders.note(kBadValue, at, 0);
  }
  EXPECT(flat.holds(expected));
  EXPECT(offenders.any() == (plant != Plant::kNothing));
  EXPECT(offenders.match(fault));
}

// Bags take ids, and may end with them. Segments have a pointer for each batch, which may start late.
void compare_numbers(int64_t count, int64_t offset_count, bool are_segments, Plant plant) {
  constexpr int64_t kRows = 7, kPadding = 2;
  const int64_t batches = are_segments ? 3 : 1, bags = offset_count - (are_segments || below(2));
  const Dtype index_dtype = any_index_dtype();
  Indices offsets = skewed_indices(batches * offset_count, count + 1), ids = skewed_indices(count, kRows);
  for (auto first = offsets.begin(); first != offsets.end(); first += offset_count) {
    std::sort(first, first + offset_count);
    if (!are_segments) *first = 0;
  }
  if (plant == Plant::kIndices) plant_bad_indices(ids, kRows, index_dtype);
  if (plant == Plant::kOffsets) plant_bad_indices(offsets, count + 1, index_dtype);

  const DeviceTensor device_offsets(index_dtype, offsets, {batches, offset_count}),
      device_ids(index_dtype, ids, {count});
  const DeviceTensor numbers(Dtype::kInt64, {batches, count});
  BagNumbers task{};
  task.chunks = ceil_div(std::max(count, offset_count), 4);
  task.chunk_ids = ceil_div(count, task.chunks);
  task.chunk_offsets = ceil_div(offset_count, task.chunks);
  task.items = batches * task.chunks;
  task.bags = {device_offsets.as_indices(), offset_count, bags, count, nullptr, false, are_segments};
  if (!are_segments) task.ids = device_ids.as_indices();
  task.rule = {kRows, kPadding};
  task.reports = true;
  task.numbers = numbers.data();
  const std::optional<Fault> fault = run_job(plan_task(&task, task.items, 64, true));

  Offenders offenders;
  Numbers expected(batches * count, -1);
  for (int64_t at = 0; at < batches * offset_count; ++at) {
    const int64_t bag = at % offset_count, end = bag + 1 < offset_count ? offsets[at + 1] : count;
    const bool falls = bag > 0 && offsets[at] < offsets[at - 1];
    if (offsets[at] < 0 || offsets[at] > count || falls) offenders.note(kBadOffset, at, offsets[at]);
    for (int64_t id = offsets[at]; plant != Plant::kOffsets && bag < bags && id < end; ++id) {
      const bool is_member = are_segments || (ids[id] >= 0 && ids[id] < kRows && ids[id] != kPadding);
      if (is_member) expected[at / offset_count * count + id] = bag;
    }
  }
  // Past a bad offset, all that is promised is that each number is safe to use.
  for (const double number : numbers.read()) EXPECT(-1 <= number && number < bags);
  EXPECT(plant == Plant::kOffsets || numbers.holds(expected));
  EXPECT(offenders.any() == (plant == Plant::kOffsets));
  EXPECT(offenders.match(fault));
}

// A bad id is in no bag, so its row is never read.
void compare_dots(Dtype dtype, int64_t count, int64_t width, bool is_transposed) {
  constexpr int64_t kRows = 7, kBags = 4;
  const Dtype index_dtype = any_index_dtype();
  const Numbers table = whole_numbers(kRows * width), grad = whole_numbers(kBags * width);
  Indices ids = skewed_indices(count, kRows), numbers(count);
  plant_bad_indices(ids, kRows, index_dtype);
  for (int64_t id = 0; id < count; ++id) numbers[id] = ids[id] < 0 || ids[id] >= kRows ? -1 : below(kBags + 1) - 1;

  const DeviceTensor device_table(dtype, table, {kRows * width}), device_grad(dtype, grad, {kBags, width});
  const DeviceTensor device_ids(index_dtype, ids, {count}), device_numbers(Dtype::kInt64, numbers, {count});
  const DeviceTensor dots(dtype, {count});
  const int64_t by_row = is_transposed ? 1 : width, by_column = is_transposed ? kRows : 1, size = dots.element_size();
  const BagDots task{count,
                     dtype,
                     width,
                     device_ids.as_indices(),
                     device_numbers.data(),
                     device_table.data(),
                     by_row * size,
                     by_column * size,
                     device_grad.data(),
                     dots.data()};
  EXPECT(!run_job(plan_task(&task, count, 16, false)));

  Numbers expected(count);
  for (int64_t at = 0; at < count * width; ++at) {
    const int64_t id = at / width, column = at % width;
    if (numbers[id] >= 0)
      expected[id] += table[ids[id] * by_row + column * by_column] * grad[numbers[id] * width + column];
  }
  EXPECT(dots.holds(expected));
}

// The users are a mask, or labels that may be ignored. Only the last can be in use.
void compare_used_scalar(double value, Dtype user_dtype, bool is_used) {
  constexpr int64_t kUsers = 1000;
  const int64_t unused = user_dtype == Dtype::kInt8 ? 0 : -100;
  Indices users(kUsers, unused);
  if (is_used) users.back() = 1;
  const DeviceTensor scalar(Dtype::kHalf, Numbers{value}, {1}), device_users(user_dtype, users, {kUsers});
  const UsedScalar task{300,
                        scalar.data(),
                        2,
                        finite_test(Dtype::kHalf, Finite::kAll),
                        device_users.data(),
                        device_users.element_size(),
                        kUsers,
                        unused};
  const std::optional<Fault> fault = run_job(plan_task(&task, task.items, 8, true));
  EXPECT(fault.has_value() == (is_used && std::isnan(value)));
  EXPECT(!fault || fault->kind == kBadValue);
}

void compare_fresh_faults(int64_t count, bool has_fresh) {
  Numbers results = whole_numbers(count), given = whole_numbers(count);
  Offenders offenders;
  for (int64_t at = count - 1; at >= 0; at -= 1 + below(200)) {
    results[at] = NAN;
    has_fresh&& at % 3 != 1 ? offenders.note(kBadValue, at, 0) : void(given[at] = -INFINITY);
  }
  const DeviceTensor device_results(Dtype::kBFloat16, results, {count}), device_given(Dtype::kDouble, given, {count});
  const FreshFaults task{count,
                         {device_results.data(), 2, finite_test(Dtype::kBFloat16, Finite::kAll)},
                         {device_given.data(), 8, finite_test(Dtype::kDouble, Finite::kAll)}};
  EXPECT(offenders.any() == has_fresh);
  EXPECT(offenders.match(run_job(plan_task(&task, count, 16, true))));
}

}  // namespace

void test_tasks() {
  // With the larger count there are several blocks, and the grid strides.
  for (const int64_t count : {1, 9, 700}) {
    const char* const tuning = "blocks_per_multiprocessor=2";
    for (const bool flag : {false, true}) {
      for (const Plant plant : {Plant::kNothing, Plant::kIndices, Plant::kValues}) {
        // Fewer values than indices, one at a time; and more, in packs.
        for (const int64_t value_count : {int64_t{5}, count < 100 ? 64 * count : 12}) {
          begin_case(tuning, "subscripts: count, steps, plant, values", count, flag, plant, value_count);
          compare_subscripts(std::min<int64_t>(count, 100), flag, plant, value_count == 5 ? 0 : 2, value_count);
        }
      }
      for (const Plant plant : {Plant::kNothing, Plant::kIndices, Plant::kOffsets}) {
        for (const int64_t offset_count : {1, 6, 900}) {
          begin_case(tuning, "numbers: count, offsets, segments, plant", count, offset_count, flag, plant);
          compare_numbers(count, offset_count, flag, plant);
        }
      }
      for (const Dtype dtype : {Dtype::kHalf, Dtype::kBFloat16, Dtype::kFloat, Dtype::kDouble}) {
        begin_case(tuning, "dots: dtype, count, transposed", dtype, count, flag);
        compare_dots(dtype, count, count > 100 ? 3 : 19, flag);
      }
      begin_case(tuning, "fresh faults: count, any", count, flag);
      compare_fresh_faults(count, flag);
    }
  }
  for (const Dtype dtype : {Dtype::kInt8, Dtype::kInt64}) {
    for (const bool is_used : {false, true}) {
      begin_case("", "a used scalar: dtype, used", dtype, is_used);
      for (const double value : {1.0, double{NAN}}) compare_used_scalar(value, dtype, is_used);
    }
  }
}

}  // namespace kernel_test
