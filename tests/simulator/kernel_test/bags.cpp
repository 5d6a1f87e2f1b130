// Bags, CSR segments, the positions of their extremes, and the gradient of bags.
#include "harness.h"

namespace kernel_test {
namespace {

enum class Mode { kSum, kScaledSum, kMean, kMax, kMin };
constexpr int64_t kPadding = 2;

// Bags of 0, 1, 2, 3 and 4 times `step` ids. Segments have no ids, and leave out the first and the last row.
void compare_bags(Dtype dtype, int64_t step, int64_t width, Mode mode, bool are_segments, Plant plant) {
  constexpr int64_t kBags = 5;
  Indices offsets{are_segments};
  for (int64_t bag = 0; bag < kBags; ++bag) offsets.push_back(offsets.back() + bag * step);
  const int64_t count = offsets.back() + are_segments, rows = are_segments ? count : 7;
  if (!are_segments && below(2)) offsets.pop_back();  // the last bag then ends with the ids
  const int64_t offset_count = offsets.size(), padding = are_segments ? -1 : kPadding;

  const Dtype index_dtype = any_index_dtype();
  Numbers table = whole_numbers(rows * width), scales = whole_numbers(count, 1, mode == Mode::kScaledSum ? 3 : 1);
  Indices ids(count);
  for (int64_t id = 0; id < count; ++id) ids[id] = are_segments ? id : id == 3 ? 0 : below(rows);
  if (plant == Plant::kIndices) plant_bad_indices(ids, rows, index_dtype);
  if (plant == Plant::kOffsets) plant_bad_indices(offsets, count + 1, index_dtype);
  if (plant == Plant::kValues) table[ids[3] * width + below(width)] = INFINITY;
  if (plant == Plant::kScales) scales[3] = INFINITY;

  const DeviceTensor device_table(dtype, table, {rows, width}), device_scales(dtype, scales, {count});
  const DeviceTensor device_ids(index_dtype, ids, {count}), device_offsets(index_dtype, offsets, {offset_count});
  const DeviceTensor out(dtype, {kBags, width}), args(Dtype::kInt64, {kBags, width});
  const bool is_extreme = mode >= Mode::kMax;
  const int64_t one = 1, no_place = are_segments ? count : -1;
  const Action action = mode == Mode::kMax ? Action::kMax : mode == Mode::kMin ? Action::kMin : Action::kSum;
  const View index = are_segments ? View{nullptr, 1, &count, &one, 1} : device_ids.view(), scale = device_scales.view();
  Job job = plan_bags({action, dtype, device_table.view(), index, out.view(), 0, 0, padding}, device_offsets.view(),
                      mode == Mode::kScaledSum ? &scale : nullptr, mode == Mode::kMean);
  job.bags.may_start_late = are_segments;
  if (is_extreme) job.args = {args.data(), no_place, {}, {}};
  const std::optional<Fault> fault = run_job(job);

  Offenders offenders;
  for (int64_t bag = 0; bag < offset_count; ++bag) {
    const bool falls = bag > 0 && offsets[bag] < offsets[bag - 1];
    if (offsets[bag] < 0 || offsets[bag] > count || falls) offenders.note(kBadOffset, bag, offsets[bag]);
  }
  offsets.push_back(count);
  Numbers results(kBags * width), places(kBags * width, no_place);
  for (int64_t at = 0; at < kBags * width; ++at) {
    const int64_t bag = at / width, column = at % width, end = std::clamp<int64_t>(offsets[bag + 1], 0, count);
    int64_t members = 0;
    for (int64_t id = std::clamp<int64_t>(offsets[bag], 0, count); id < end; ++id) {
      const bool is_bad = ids[id] < 0 || ids[id] >= rows;
      if (is_bad) offenders.note(kBadIndex, id * width + column, ids[id]);
      if (is_bad || ids[id] == padding) continue;
      const double term = table[ids[id] * width + column];
      if (std::isinf(term)) offenders.note(kBadValue, id * width + column, ids[id]);
      if (std::isinf(scales[id]) && column == 0) offenders.note(kBadScale, id, 0);
      const bool wins = members++ == 0 || (mode == Mode::kMax ? term > results[at] : term < results[at]);
      if (!is_extreme) results[at] += scales[id] * term;
      if (!is_extreme || !wins) continue;
      results[at] = term;
      places[at] = ids[id];
    }
    if (mode == Mode::kMean && members > 0) results[at] /= members;
  }
  EXPECT(out.holds(results));
  EXPECT(!is_extreme || args.holds(places));
  EXPECT(offenders.any() == (plant != Plant::kNothing));
  EXPECT(offenders.match(fault));
}

// Each id adds the gradient of its bag to its row. One in no bag has the number -1, and adds nothing.
void compare_gradient(Dtype dtype, int64_t count, int64_t width, bool is_scaled, Plant plant) {
  constexpr int64_t kRows = 9, kBags = 6;
  const Dtype index_dtype = any_index_dtype();
  Numbers table = whole_numbers(kRows * width), grad = whole_numbers(kBags * width);
  const Numbers scales = whole_numbers(count, 1, is_scaled ? 3 : 1);
  Indices ids = skewed_indices(count, kRows), numbers(count);
  for (int64_t id = 0; id < count; ++id) numbers[id] = id % 5 == 4 ? -1 : id * kBags / count;
  if (plant == Plant::kIndices) plant_bad_indices(ids, kRows, index_dtype);
  if (plant == Plant::kValues) grad[below(width)] = INFINITY;

  const DeviceTensor device_table(dtype, table, {kRows, width}), device_grad(dtype, grad, {kBags, width});
  const DeviceTensor device_ids(index_dtype, ids, {count}), device_numbers(Dtype::kInt64, numbers, {count});
  const DeviceTensor device_scales(dtype, scales, {count});
  const int64_t sizes[] = {count, width}, strides[] = {0, 1};
  const View terms{device_grad.data(), 2, sizes, strides, device_grad.element_size()};
  Request request{Action::kSum, dtype, device_table.view(), device_ids.view(), terms, 0, 0};
  request.is_ordered = true;
  Job job = plan(request);
  job.problem.shared = {device_numbers.data(), width * terms.element_size, is_scaled ? device_scales.data() : nullptr};
  const std::optional<Fault> fault = run_job(job);

  Offenders offenders;
  for (int64_t at = 0; at < count * width; ++at) {
    const int64_t id = at / width, column = at % width;
    const bool is_bad = ids[id] < 0 || ids[id] >= kRows;
    if (is_bad) offenders.note(kBadIndex, at, ids[id]);
    if (is_bad || numbers[id] < 0) continue;
    const double term = grad[numbers[id] * width + column];
    if (std::isinf(term)) offenders.note(kBadValue, at, numbers[id]);
    table[ids[id] * width + column] += scales[id] * term;
  }
  EXPECT(device_table.holds(table));
  EXPECT(offenders.any() == (plant != Plant::kNothing));
  EXPECT(offenders.match(fault));
}

}  // namespace

void test_bags() {
  for (const Dtype dtype : {Dtype::kFloat, Dtype::kBFloat16, Dtype::kDouble}) {
    // One element, odd rows, one or more packs of 16 bytes; and with the longer step, lanes share a bag.
    for (const int64_t width : {1, 3, 8, 24}) {
      for (const Mode mode : {Mode::kSum, Mode::kScaledSum, Mode::kMean, Mode::kMax, Mode::kMin}) {
        for (const Plant plant : {Plant::kNothing, Plant::kIndices, Plant::kValues, Plant::kOffsets, Plant::kScales}) {
          if (plant == Plant::kScales && mode != Mode::kScaledSum) continue;
          for (const bool are_segments : {false, true}) {
            if (are_segments && (plant == Plant::kIndices || mode == Mode::kScaledSum)) continue;
            const int64_t step = below(2) ? 1 : 35;
            begin_case("", "bags: dtype, step, width, mode, segments, plant", dtype, step, width, mode, are_segments,
                       plant);
            compare_bags(dtype, step, width, mode, are_segments, plant);
          }
        }
      }
      for (const char* tuning : {"", "ranked_rows=0,shortest_chunk=4"}) {
        for (const Plant plant : {Plant::kNothing, Plant::kIndices, Plant::kValues}) {
          const bool is_scaled = below(2);
          begin_case(tuning, "gradient: dtype, width, scaled, plant", dtype, width, is_scaled, plant);
          compare_gradient(dtype, 150, width, is_scaled, plant);
        }
      }
    }
  }
  begin_case("blocks_per_multiprocessor=1", "a grid that strides");
  compare_bags(Dtype::kFloat, 2, 131, Mode::kMax, false, Plant::kIndices);
  compare_bags(Dtype::kFloat, 2, 131, Mode::kMin, true, Plant::kOffsets);
}

}  // namespace kernel_test
