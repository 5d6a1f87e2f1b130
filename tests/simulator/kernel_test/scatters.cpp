// Gathers, assignments and reductions.
#include "tensors.h"

namespace kernel_test {
namespace {

template <class T>
void compare_with_loops(Dtype dtype, Shape shape, Action action, bool is_ordered, Plant plant) {
  const auto number = [](float value) { return narrow<T>(static_cast<Wide<T>>(value)); };
  const bool gathers = action == Action::kGather, scans_first = !gathers && randomness() % 2;
  // Every order gives the same sum and product of these, and a term that is dropped changes them.
  const auto term = [&]() -> float {
    if (std::is_integral_v<T>) return randomness() % 2 ? 3 : 5;
    if (action == Action::kSum) return randomness() % 2 ? 1 : -1;
    return randomness() % 64 == 0 ? 2 : -1;
  };
  const auto numbers = [&](int64_t count) {
    std::vector<T> values(count);
    const bool has_terms = action == Action::kSum || action == Action::kProduct;
    for (T& value : values) value = number(has_terms ? term() : randomness() % 100);
    return values;
  };
  // Plain assignment may race on duplicates, as stock does.
  const bool is_unique = action == Action::kAssign && !is_ordered;
  if (is_unique) shape.rows = shape.count;
  const int64_t total = shape.count * shape.width, per_index = shape.by_element ? 1 : shape.width;
  // A swap reads, and puts back, the rest of the word around a narrow element. A 16-bit sum needs no such room.
  const bool swaps = reduces(action) && (std::is_integral_v<T> || (action != Action::kSum && !is_ordered));
  const int64_t granule = swaps ? ceil_div(4, sizeof(T)) : 1;
  std::vector<T> table = numbers(ceil_div(shape.rows * shape.width, granule) * granule), dense = numbers(total);
  std::vector<int64_t> index(total / per_index);
  for (int64_t i = 0; i < static_cast<int64_t>(index.size()); ++i) {
    index[i] =
        is_unique ? shape.rows - 1 - i * per_index / shape.width : randomness() % 2 * (randomness() % shape.rows);
  }
  for (int i = 0; i < 3 && plant != Plant::kNothing; ++i) {
    const int64_t bad[] = {shape.rows, INT64_MIN, (int64_t{1} << 32) + 1}, at = randomness() % total;
    if (plant == Plant::kIndices) index[at / per_index] = bad[i];
    if (plant == Plant::kValues)
      (gathers ? table[index[at / per_index] * shape.width + at % shape.width] : dense[at]) = number(INFINITY);
  }

  const Tensors<T> tensors{shape, DeviceArray<T>(table), DeviceArray<T>(dense), DeviceArray<int64_t>(index)};
  const std::optional<Fault> fault = tensors.run(action, dtype, is_ordered, scans_first);

  const bool writes = !(scans_first && plant != Plant::kNothing);
  int64_t offenders = 0, first = -1;
  for (int64_t at = 0; at < total; ++at) {
    const int64_t row = index[at / per_index];
    const bool is_bad = row < 0 || row >= shape.rows;
    T* const cell = is_bad ? nullptr : &table[row * shape.width + at % shape.width];
    if ((is_bad || std::isinf(static_cast<double>(widen(gathers ? *cell : dense[at])))) && offenders++ == 0) first = at;
    if (gathers) dense[at] = is_bad ? T{} : *cell;
    if (is_bad || !writes) continue;
    if (action == Action::kAssign) *cell = dense[at];
    if (action == Action::kSum) *cell = narrow<T>(widen(*cell) + widen(dense[at]));
    if (action == Action::kMax && widen(dense[at]) > widen(*cell)) *cell = dense[at];
    if (action == Action::kProduct) *cell = narrow<T>(widen(*cell) * widen(dense[at]));
  }
  const auto same = [](const std::vector<T>& a, const std::vector<T>& b) {
    return std::equal(a.begin(), a.end(), b.begin(), [](T x, T y) { return widen(x) == widen(y); });
  };
  EXPECT(same(tensors.table.read(), table));
  EXPECT(same(tensors.dense.read(), dense));
  EXPECT(fault.has_value() == (plant != Plant::kNothing));
  if (!fault) return;
  EXPECT(fault->kind == (plant == Plant::kIndices ? kBadIndex : kBadValue));
  EXPECT(fault->tally.count == offenders);
  EXPECT(fault->tally.first.position == first);
  EXPECT(fault->tally.first.index == index[first / per_index]);
}

// Between them, these small shapes reach every path.
constexpr const char* kTunings[] = {
    "hot_search_rows=1",
    "hot_search_rows=1,shortest_chunk=4,ranked_rows=0",
    "narrow_iterator_units=0,unaligned_gather_alignment=0,long_run=4,last_writer_keys_per_row=0",
};

template <class T>
void test_kernels(Dtype dtype) {
  // One unit; odd, 4-byte and 16-byte rows; three levels of reduction; an index for each element.
  const Shape shapes[] = {{3, 1, 1, false},   {5, 70, 9, false},  {5, 70, 2, false},
                          {9, 45, 16, false}, {4, 600, 1, false}, {6, 40, 5, true}};
  for (const Shape& shape : shapes) {
    for (const Action action : {Action::kGather, Action::kAssign, Action::kSum, Action::kProduct, Action::kMax}) {
      for (const bool is_ordered : {false, true}) {
        if (is_ordered && action == Action::kGather) continue;
        for (const Plant plant : {Plant::kNothing, Plant::kIndices, Plant::kValues}) {
          if (plant == Plant::kValues && std::is_integral_v<T>) continue;
          const char* const changes = kTunings[randomness() % std::size(kTunings)];
          begin_case(changes, "dtype, count, width, action, plant", dtype, shape.count, shape.width, action, plant);
          compare_with_loops<T>(dtype, shape, action, is_ordered, plant);
        }
      }
    }
  }
}

void test_overflow_is_seen_once() {
  for (const bool is_ordered : {false, true}) {
    const Tensors<float> tensors{{3, 100, 4, false},
                                 DeviceArray(std::vector<float>(12)),
                                 DeviceArray(std::vector<float>(400, 1e37f)),
                                 DeviceArray(std::vector<int64_t>(100, 2))};
    const auto fault = tensors.run(Action::kSum, Dtype::kFloat, is_ordered, true);
    EXPECT(fault && fault->kind == kOverflow && fault->tally.count == 4 && fault->tally.first.position == 8);
  }
}

// Another stream may rewrite the indices between two blocks' reads of them. The ranks then clash, and
// leave places of the workspace as they were. Here it is all like that.
void test_a_ranked_sum_trusts_no_place() {
  constexpr int64_t kCount = 100, kWidth = 4;
  const DeviceArray table(std::vector<float>(3 * kWidth)), dense(std::vector<float>(kCount * kWidth, 1));
  const DeviceArray index(std::vector<int64_t>(kCount, 0));
  const int64_t table_sizes[] = {3, kWidth}, dense_sizes[] = {kCount, kWidth}, strides[] = {kWidth, 1};
  Request request{Action::kSum,
                  Dtype::kFloat,
                  {table.bytes(), 2, table_sizes, strides, 4},
                  {index.bytes(), 1, dense_sizes, strides + 1, 8},
                  {dense.bytes(), 2, dense_sizes, strides, 4},
                  0,
                  0};
  request.is_ordered = true;
  const Job job = plan(request);
  // Key, row, and the run's begin and end: a bad key, a bad row in the only run, a bad end, and a bad begin.
  std::vector<uint32_t> places = {3, 0, 0, 1, 1, 5000, 1, 2, 2, 0, 2, 101, 2, 0, ~0u, 4};
  places.resize(cuda::gpu().workspace_bytes(job) / sizeof(uint32_t), ~0u);
  const DeviceArray workspace(places);
  sim::skip_next_launch();
  EXPECT(!run_job_in(workspace.bytes(), job));
  EXPECT(table.read() == std::vector<float>({0, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0}));
}

}  // namespace

void test_scatters() {
  test_overflow_is_seen_once();
  test_a_ranked_sum_trusts_no_place();
  test_kernels<float>(Dtype::kFloat);
  test_kernels<BFloat16>(Dtype::kBFloat16);
  test_kernels<double>(Dtype::kDouble);
  test_kernels<uint8_t>(Dtype::kInt8);
  begin_case("", "a grid that strides");
  compare_with_loops<float>(Dtype::kFloat, {50, 5000, 3, false}, Action::kSum, false, Plant::kIndices);
  compare_with_loops<float>(Dtype::kFloat, {50, 5000, 6, false}, Action::kMax, false, Plant::kValues);
  compare_with_loops<float>(Dtype::kFloat, {50, 5001, 5, false}, Action::kGather, false, Plant::kIndices);
  compare_with_loops<float>(Dtype::kFloat, {50, 7000, 5, true}, Action::kGather, false, Plant::kIndices);
  for (const char* changes : {"", "ranked_rows=0"}) {
    cuda::tuning() = cuda::Tuning::parse(changes);
    for (const int64_t width : {8300, 8301}) {
      compare_with_loops<float>(Dtype::kFloat, {5, 2, width, false}, Action::kSum, true, Plant::kValues);
    }
    compare_with_loops<float>(Dtype::kFloat, {3, 500, 36, false}, Action::kSum, true, Plant::kIndices);
  }
}

}  // namespace kernel_test
