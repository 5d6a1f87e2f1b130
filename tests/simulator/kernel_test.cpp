// Runs the CUDA half on device memory that the host cannot touch, against plain loops.
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "core/gpu.h"
#include "core/layout.h"
#include "cuda/stream_events.cuh"
#include "cuda/tuning.h"
#include "device_array.h"

using namespace safeops;

namespace {

#define EXPECT(condition) \
  if (!(condition)) throw std::runtime_error("line " + std::to_string(__LINE__) + ": expected " #condition)

std::mt19937 randomness(7);
std::string current_case;

// A rows x width table, and `count` rows of values that go to or come from it.
struct Shape {
  int64_t rows, count, width;
  bool by_element;
};

// With no slot, it borrows one and waits.
std::optional<Fault> run_job(const Job& job, const Stream& stream, Slot slot, char* workspace) {
  const Gpu& gpu = cuda::gpu();
  if (slot.kind == Slot::kNone) slot = {Slot::kBorrowed, gpu.borrow_slot(stream.device)};
  gpu.enqueue(job, stream, slot, workspace);
  return slot.kind == Slot::kBorrowed ? gpu.wait(stream, slot.number) : std::nullopt;
}

template <class T>
struct Tensors {
  Shape shape;
  DeviceArray<T> table, dense;
  DeviceArray<int64_t> index;

  std::optional<Fault> run(Action action, Dtype dtype, bool is_ordered, bool scans_first, Slot slot = {},
                           int stream = 0) const {
    const int64_t table_sizes[] = {shape.rows, shape.width}, dense_sizes[] = {shape.count, shape.width};
    const int64_t strides[] = {shape.width, 1},
                  index_strides[] = {shape.by_element ? shape.width : 1, shape.by_element};
    Request request{action,
                    dtype,
                    {table.bytes(), 2, table_sizes, strides, sizeof(T)},
                    {index.bytes(), 2, dense_sizes, index_strides, 8},
                    {dense.bytes(), 2, dense_sizes, strides, sizeof(T)},
                    0,
                    kByElement};
    request.is_ordered = is_ordered;
    request.scans_first = scans_first;
    const Job job = plan(request);
    int device = 0;
    cudaGetDevice(&device);
    const size_t bytes = cuda::gpu().workspace_bytes(job);
    if (bytes == 0) return run_job(job, {device, current_stream(stream)}, slot, nullptr);
    const DeviceArray<char> workspace(std::vector<char>(bytes, -1));
    return run_job(job, {device, current_stream(stream)}, slot, workspace.bytes());
  }
};

enum class Plant { kNothing, kIndices, kValues };

template <class T>
void compare_with_loops(Dtype dtype, Shape shape, Action action, bool is_ordered, Plant plant) {
  const auto number = [](float value) { return narrow<T>(static_cast<Wide<T>>(value)); };
  const bool gathers = action == Action::kGather, scans_first = !gathers && randomness() % 2;
  // Small whole numbers, mostly 0 in a sum and 1 in a product: every order gives the same result.
  const auto numbers = [&](int64_t count) {
    std::vector<T> values(count);
    const bool is_exact = action != Action::kSum && action != Action::kProduct;
    for (T& value : values)
      value = number(is_exact ? randomness() % 100 : (action == Action::kProduct) + (randomness() % 64 == 0));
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
  EXPECT(fault->offence == (plant == Plant::kIndices ? kBadIndex : kBadValue));
  EXPECT(fault->tally.count == offenders);
  EXPECT(fault->tally.first.position == first);
  EXPECT(fault->tally.first.index == index[first / per_index]);
}

// Between them, these small shapes reach every path.
constexpr const char* kTunings[] = {
    "hot_search_rows=1",
    "hot_search_rows=1,shortest_chunk=4,ranked_rows=0",
    "narrow_walk_units=0,stitched_alignment=0,long_run=4,claimed_keys_per_row=0",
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
          current_case = "dtype " + std::to_string(int(dtype)) + ", " + std::to_string(shape.count) + " x " +
                         std::to_string(shape.width) + ", action " + std::to_string(int(action)) + ", plant " +
                         std::to_string(int(plant));
          cudaSetDevice(randomness() % sim::kDevices);
          const char* const changes = kTunings[randomness() % std::size(kTunings)];
          cuda::tuning() = cuda::Tuning::parse(changes);
          current_case += std::string(", ") + changes;
          compare_with_loops<T>(dtype, shape, action, is_ordered, plant);
        }
      }
    }
  }
}

// Bags of 0, 1, 2, ... times `step` ids, of which one is bad.
void test_bags(int64_t count, int64_t step, int64_t width) {
  constexpr int64_t kRows = 7;
  std::vector<float> table(kRows * width), expected(count * width);
  std::iota(table.begin(), table.end(), 0);
  std::vector<int64_t> ids, offsets;
  for (int64_t bag = 0; bag < count; ++bag) {
    offsets.push_back(ids.size());
    for (int64_t i = 0; i < bag * step; ++i) {
      ids.push_back(ids.size() == 2 ? kRows : randomness() % kRows);
      for (int64_t column = 0; column < width && ids.back() < kRows; ++column)
        expected[bag * width + column] += table[ids.back() * width + column];
    }
  }
  const DeviceArray<float> device_table(table), out(std::vector<float>(expected.size(), -1));
  const DeviceArray<int64_t> device_ids(ids), device_offsets(offsets);
  const int64_t table_sizes[] = {kRows, width}, out_sizes[] = {count, width}, strides[] = {width, 1};
  const int64_t id_count = ids.size();
  const Request request{Action::kSum,
                        Dtype::kFloat,
                        {device_table.bytes(), 2, table_sizes, strides, 4},
                        {device_ids.bytes(), 1, &id_count, strides + 1, 8},
                        {out.bytes(), 2, out_sizes, strides, 4},
                        0,
                        0};
  const Job job = plan_bags(request, {device_offsets.bytes(), 1, &count, strides + 1, 8}, nullptr, false);
  const auto fault = run_job(job, {1, current_stream()}, {}, nullptr);
  EXPECT(out.read() == expected);
  EXPECT(fault && fault->offence == kBadIndex && fault->tally.count == width);
  EXPECT(fault->tally.first.position == 2 * width);
}

Tensors<float> lookup(const std::vector<int64_t>& ids) {
  const int64_t count = ids.size();
  return {{4, count, 1, false},
          DeviceArray(std::vector<float>(4)),
          DeviceArray(std::vector<float>(count)),
          DeviceArray(ids)};
}

std::vector<Fault> drain(int device = 1) { return cuda::gpu().drain({device, current_stream()}); }

void test_overflow_is_seen_once() {
  for (const bool is_ordered : {false, true}) {
    const Tensors<float> tensors{{3, 100, 4, false},
                                 DeviceArray(std::vector<float>(12)),
                                 DeviceArray(std::vector<float>(400, 1e37f)),
                                 DeviceArray(std::vector<int64_t>(100, 2))};
    const auto fault = tensors.run(Action::kSum, Dtype::kFloat, is_ordered, true);
    EXPECT(fault && fault->offence == kOverflow && fault->tally.count == 4 && fault->tally.first.position == 8);
  }
}

void test_queued_streams() {
  const auto clean = lookup({0, 1}), other_clean = lookup({2}), bad = lookup({0, 9, 9}), other_bad = lookup({-5});
  sim_hold(true);
  for (uint64_t launch = 1; launch <= 2000; ++launch) {
    const bool is_bad = launch % 500 == 0;
    (is_bad ? bad : clean).run(Action::kGather, Dtype::kFloat, false, false, {Slot::kDeferred, 7, launch}, 1);
    if (launch % 100 == 0)
      (launch == 1700 ? other_bad : other_clean)
          .run(Action::kGather, Dtype::kFloat, false, false, {Slot::kDeferred, 8, launch}, 2);
  }
  EXPECT(!other_clean.run(Action::kGather, Dtype::kFloat, false, false));  // a waiting call hears only of itself
  EXPECT(cuda::gpu().deferring_devices(true).empty());
  const std::vector<Fault> faults = drain();
  sim_hold(false);
  EXPECT(faults.size() == 2);
  EXPECT(faults[0].context == 500 && faults[0].repeats == 3 && faults[0].tally.count == 2);
  EXPECT(faults[1].context == 1700 && faults[1].repeats == 0 && faults[1].tally.first.index == -5);
  EXPECT(drain().empty());
}

void test_replays_do_not_merge() {
  auto tensors = lookup({0, 0, 0});
  sim_begin_capture(1, 3);
  tensors.run(Action::kGather, Dtype::kFloat, false, false, {Slot::kCaptured, 9, 42}, 3);
  const int graph = sim_end_capture(1, 3);
  for (int round = 0; round < 2; ++round) {
    for (const std::vector<int64_t>& ids : {std::vector<int64_t>{1, 2, 3}, {1, 2, 70}, {80, 80, 80}}) {
      tensors.index.write(ids);
      sim_replay(graph, 1, 0);
    }
    const std::vector<Fault> faults = drain();
    EXPECT(faults.size() == 1 && faults[0].context == 42 && faults[0].repeats == 1);
    EXPECT(faults[0].tally.count == 1 && faults[0].tally.first.position == 2 && faults[0].tally.highest == 70);
  }
}

void test_a_replay_during_a_drain() {
  const auto captured = lookup({70}), launched = lookup({80});
  sim_begin_capture(1, 3);
  captured.run(Action::kGather, Dtype::kFloat, false, false, {Slot::kCaptured, 3, 1}, 3);
  const int graph = sim_end_capture(1, 3);
  launched.run(Action::kGather, Dtype::kFloat, false, false, {Slot::kDeferred, 4, 2});
  sim::after_next_copy([&] { sim_replay(graph, 1, 2); });
  for (const int64_t index : {80, 70}) {
    const std::vector<Fault> faults = drain();
    EXPECT(faults.size() == 1 && faults[0].tally.first.index == index);
  }
}

// On device 0, which has no graph.
void test_a_drain_waits_for_our_launches_alone() {
  const auto clean = lookup({0}), bad = lookup({9});
  const auto defer = [](const Tensors<float>& tensors, int stream, int slot = 5) {
    tensors.run(Action::kGather, Dtype::kFloat, false, false, {Slot::kDeferred, slot, 1}, stream);
  };
  const int64_t device_waits = sim_count("cudaDeviceSynchronize");
  sim_hold(true);

  int others_done = 0;
  for (int launch = 0; launch < 10; ++launch) defer(clean, 1 + launch % 2);
  for (const int stream : {1, 3}) {
    sim::enqueue_kernel({dim3(1), dim3(32), 0, current_stream(stream), nullptr, 0}, 0, [&] { ++others_done; });
  }
  const int64_t event_waits = sim_count("cudaEventSynchronize");
  EXPECT(drain(0).empty() && drain(0).empty());
  EXPECT(others_done == 0 && sim_count("cudaEventSynchronize") == event_waits + 2);
  sim_progress();

  defer(bad, 1);
  sim::replace_stream(0, 1);
  defer(clean, 1);
  EXPECT(drain(0).size() == 1);

  sim_fail_launch_after(1);  // the scan starts, and the write does not
  try {
    bad.run(Action::kAssign, Dtype::kFloat, false, true, {Slot::kDeferred, 5, 1}, 2);
  } catch (const std::runtime_error&) {
  }
  EXPECT(drain(0).size() == 1);

  defer(bad, 1);
  sim_begin_capture(0, 1);
  EXPECT(drain(0).size() == 1);
  sim_end_capture(0, 1);

  const auto defer_on_new_streams = [&](size_t count) {
    while (count-- > 0) {
      sim::replace_stream(0, 1);
      defer(count == 0 ? bad : clean, 1);
    }
  };
  constexpr size_t kMost = cuda::StreamEvents::kMostStreams;
  for (int round = 0; round < 2; ++round) {
    defer_on_new_streams(kMost);
    EXPECT(drain(0).size() == 1 && sim_count("cudaDeviceSynchronize") == device_waits);
  }
  const int64_t events = sim_count("cudaEventCreateWithFlags");
  defer_on_new_streams(kMost + 1);
  EXPECT(drain(0).size() == 1 && sim_count("cudaEventCreateWithFlags") == events);
  EXPECT(drain(0).empty() && sim_count("cudaDeviceSynchronize") == device_waits + 1);
  sim_hold(false);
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
  EXPECT(!run_job(job, {1, current_stream()}, {}, workspace.bytes()));
  EXPECT(table.read() == std::vector<float>({0, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0, 0}));
}

void test_the_workspace_of_a_sorted_sum_does_not_grow_with_the_rows_width() {
  const int64_t count = 1000000, width = 4096;
  const int64_t table_sizes[] = {1, width}, source_sizes[] = {count, width}, strides[] = {0, 1};
  Request request{Action::kSum,
                  Dtype::kFloat,
                  {nullptr, 2, table_sizes, strides, 4},
                  {nullptr, 1, &count, strides + 1, 8},
                  {nullptr, 2, source_sizes, strides, 4},
                  0,
                  0};
  request.is_ordered = true;
  const size_t bytes = cuda::gpu().workspace_bytes(plan(request));
  EXPECT(0 < bytes && bytes < size_t{40} * count);
}

// The ops allocate their own outputs, so only this test can hand the planner one that does not fit.
void test_refusals() {
  struct Layout {
    std::vector<int64_t> sizes, strides;
    int element_size = 4;
    operator View() const {
      return {nullptr, static_cast<int>(sizes.size()), sizes.data(), strides.data(), element_size};
    }
  };
  const auto refuses = [](const char* why, const auto& plan_it) {
    try {
      plan_it();
    } catch (const std::runtime_error& error) {
      return std::string(error.what()).find(why) != std::string::npos;
    }
    return false;
  };
  const Layout table{{3, 4}, {4, 1}}, rows{{2, 4}, {4, 1}}, pair{{2}, {1}, 8}, ids{{5}, {1}, 8};
  const auto move = [&](Action action, const Layout& of_table, const Layout& dense) {
    return [=] { plan({action, Dtype::kFloat, of_table, pair, dense, 0, 0}); };
  };
  EXPECT(!refuses("", move(Action::kGather, table, rows)));
  EXPECT(refuses("wrong shape", move(Action::kGather, table, {{2, 5}, {5, 1}})));
  EXPECT(refuses("wrong rank", move(Action::kGather, table, {{8}, {1}})));
  EXPECT(refuses("at most 2^40", move(Action::kSum, {{int64_t{1} << 41, 4}, {0, 1}}, rows)));

  const auto bags = [&](const Layout& of_table, const Layout& out, const Layout& offsets, Action action = Action::kSum,
                        const Layout& scales = {{5}, {1}}) {
    return [=] {
      const View scale_view = scales;
      plan_bags({action, Dtype::kFloat, of_table, ids, out, 0, 0}, offsets, &scale_view, false);
    };
  };
  EXPECT(!refuses("", bags(table, rows, pair)));
  EXPECT(refuses("wrong shape", bags(table, {{2, 5}, {5, 1}}, pair)));
  EXPECT(refuses("one offset for each bag", bags(table, {{4, 4}, {4, 1}}, pair)));
  for (const Layout& out : {Layout{{2, 4, 1}, {4, 1, 1}}, Layout{{2, 4}, {1, 2}}, Layout{{2, 0}, {1, 1}}}) {
    EXPECT(refuses("contiguous matrix", bags(table, out, pair)));
  }
  EXPECT(refuses("must not be expanded", bags({{3, 4}, {1, 0}}, rows, pair)));
  EXPECT(refuses("contiguous vector", bags(table, rows, {{2}, {2}, 8})));
  EXPECT(refuses("a sum or an extreme", bags(table, rows, pair, Action::kProduct)));
  EXPECT(refuses("one scale", bags(table, rows, pair, Action::kSum, {{5}, {0}})));

  const Layout grid{{2, 3}, {3, 1}, 8};
  const auto sanitize = [&](const Layout& copy) {
    return [=] {
      const View copy_view = copy;
      plan_index_scan(grid, {3}, true, &copy_view);
    };
  };
  EXPECT(!refuses("", sanitize(grid)));
  for (const Layout& copy : {ids, Layout{{3, 2}, {2, 1}, 8}, Layout{{2, 3}, {0, 1}, 8}, Layout{{2, 3}, {3, 1}, 4}}) {
    EXPECT(refuses("an int64 for each index", sanitize(copy)));
  }
}

}  // namespace

int main() try {
  current_case = "the error buffer";
  cudaSetDevice(1);
  test_replays_do_not_merge();  // first, so that the error buffer opens inside a capture
  test_queued_streams();
  test_a_replay_during_a_drain();
  cudaSetDevice(0);
  test_a_drain_waits_for_our_launches_alone();
  cudaSetDevice(1);
  test_overflow_is_seen_once();
  test_a_ranked_sum_trusts_no_place();
  current_case = "refusals";
  test_refusals();
  current_case = "bags";
  for (const int64_t width : {1, 3, 8, 20}) {
    for (const int64_t step : {1, 70}) test_bags(5, step, width);
  }
  test_kernels<float>(Dtype::kFloat);
  test_kernels<BFloat16>(Dtype::kBFloat16);
  test_kernels<double>(Dtype::kDouble);
  test_kernels<uint8_t>(Dtype::kInt8);
  current_case = "a grid that strides";
  cuda::tuning() = {};
  test_the_workspace_of_a_sorted_sum_does_not_grow_with_the_rows_width();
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
  std::printf("%lld launches passed\n", static_cast<long long>(sim_count("cudaLaunchKernelEx")));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s: %s\n", current_case.c_str(), error.what());
  return 1;
}
