// What the host decides before any launch.
#include "core/loss.h"
#include "harness.h"

namespace kernel_test {
namespace {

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
  EXPECT(refuses("dim is out of range", [&] { plan({Action::kGather, Dtype::kFloat, table, pair, rows, 2, 0}); }));
  Request mean_of_booleans{Action::kSum, Dtype::kBool, table, pair, rows, 0, 0};
  mean_of_booleans.divisor = Divisor::kTerms;
  EXPECT(refuses("no mean", [&] { plan(mean_of_booleans); }));
  EXPECT(refuses("no mean", [&] { plan_division(rows, rows, Dtype::kBool, false, pair, Divisor::kTerms); }));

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

  const auto divide = [&](const Layout& sums, const Layout& counts) {
    return [=] { plan_division(sums, sums, Dtype::kFloat, true, counts, Divisor::kTerms); };
  };
  EXPECT(!refuses("", divide(rows, pair)));
  for (const Layout& counts : {ids, Layout{{2}, {2}, 8}, Layout{{2}, {1}, 4}}) {
    EXPECT(refuses("one int64 count", divide(rows, counts)));
  }
  EXPECT(refuses("one int64 count", divide({{2, 4}, {1, 2}}, pair)));
  for (const Layout& out : {table, Layout{{2, 4}, {1, 2}}}) {
    EXPECT(
        refuses("laid out as the sums", [&] { plan_division(out, rows, Dtype::kFloat, true, pair, Divisor::kTerms); }));
  }

  Loss loss{};
  EXPECT(!refuses("", [&] { plan_loss(loss, Dtype::kFloat, 4); }));
  EXPECT(refuses("real floats", [&] { plan_loss(loss, Dtype::kInt32, 4); }));
  loss.count = kMaxPositions + 1;
  EXPECT(refuses("at most 2^40", [&] { plan_loss(loss, Dtype::kFloat, 4); }));
  EXPECT(refuses("at most 2^40", [] { plan_task({}, kMaxPositions + 1, 8, true); }));
}

}  // namespace

void test_planner() {
  test_the_workspace_of_a_sorted_sum_does_not_grow_with_the_rows_width();
  test_refusals();
}

}  // namespace kernel_test
