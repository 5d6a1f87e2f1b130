// The kernels that look at one tensor: the scans, the copy with no bad index, and watch's census.
#include <numeric>

#include "harness.h"

namespace kernel_test {
namespace {

// A matrix that lies in memory by rows or by columns. Positions count by rows in both.
struct Matrix {
  Matrix(Dtype dtype, const Numbers& values, int64_t width, bool is_transposed)
      : sizes{static_cast<int64_t>(values.size()) / width, width},
        strides{is_transposed ? 1 : width, is_transposed ? sizes[0] : 1},
        memory(dtype, in_memory(values), {sizes[0] * width}) {}

  Numbers in_memory(const Numbers& values) const {
    Numbers stored(values.size());
    for (size_t at = 0; at < values.size(); ++at) {
      stored[at / sizes[1] * strides[0] + at % sizes[1] * strides[1]] = values[at];
    }
    return stored;
  }
  View view() const { return {memory.data(), 2, sizes, strides, memory.element_size()}; }

  int64_t sizes[2], strides[2];
  DeviceTensor memory;
};

Numbers values_with(Plant plant, int64_t count) {
  Numbers values = whole_numbers(count);
  if (plant == Plant::kNothing) return values;
  for (const double bad : {INFINITY, -INFINITY, NAN, NAN, INFINITY}) values[below(count)] = bad;
  values.back() = NAN;
  return values;
}

void compare_index_scan(int64_t rows, int64_t width, bool is_transposed, Plant plant, bool copies) {
  constexpr int64_t kSize = 9;
  const Dtype dtype = any_index_dtype();
  Indices indices(rows * width);
  for (int64_t& index : indices) index = below(2 * kSize) - kSize;
  if (plant != Plant::kNothing) plant_bad_indices(indices, kSize, dtype);
  const Matrix matrix(dtype, Numbers(indices.begin(), indices.end()), width, is_transposed);
  const DeviceTensor copy(Dtype::kInt64, {rows, width});
  const View copy_view = copy.view();
  const std::optional<Fault> fault =
      run_job(plan_index_scan(matrix.view(), {kSize, -1, false, kSize}, true, copies ? &copy_view : nullptr));

  Offenders offenders;
  Numbers expected;
  for (int64_t at = 0; at < rows * width; ++at) {
    const bool is_bad = indices[at] < -kSize || indices[at] >= kSize;
    if (is_bad) offenders.note(kBadIndex, at, indices[at]);
    expected.push_back(is_bad ? -1 : (indices[at] + kSize) % kSize);
  }
  EXPECT(!copies || copy.holds(expected));
  EXPECT(offenders.any() == (plant != Plant::kNothing));
  EXPECT(offenders.match(fault));
}

void compare_value_scan(Dtype dtype, int64_t rows, int64_t width, bool is_transposed, Plant plant, Finite finite) {
  const Numbers values = values_with(plant, rows * width);
  const Matrix matrix(dtype, values, width, is_transposed);
  Offenders offenders;
  for (int64_t at = 0; at < rows * width; ++at) {
    if (finite == Finite::kNan ? std::isnan(values[at]) : !std::isfinite(values[at])) offenders.note(kBadValue, at, 0);
  }
  EXPECT(offenders.match(run_job(plan_value_scan(matrix.view(), dtype, finite))));
}

// The one operand holds each element's position, so a sample shows where it was taken.
void compare_census(Dtype dtype, int64_t rows, int64_t width, bool is_transposed, Plant plant) {
  const Numbers values = values_with(plant, rows * width);
  Numbers positions(values.size());
  std::iota(positions.begin(), positions.end(), 0);
  const Matrix matrix(dtype, values, width, is_transposed), operand(Dtype::kDouble, positions, width, false);
  const CensusOperand sampled{operand.view(), Dtype::kDouble};
  CensusJob job;
  EXPECT(plan_census(matrix.view(), dtype, &sampled, 1, job));
  Stream stream{0, current_stream()};
  cudaGetDevice(&stream.device);
  cuda::gpu().queue_census(job, stream, 1);
  const std::vector<Census> censuses = cuda::gpu().read_censuses(stream, 2);

  EXPECT(censuses[0].is_clean());
  for (const NonFinite kind : {kNan, kPlusInfinity, kMinusInfinity}) {
    const auto is_of_kind = [&](double value) {
      return kind == kNan ? std::isnan(value) : value == (kind == kPlusInfinity ? INFINITY : -INFINITY);
    };
    const Census::Kind& found = censuses[1].kinds[kind];
    const int64_t first = std::find_if(values.begin(), values.end(), is_of_kind) - values.begin();
    EXPECT(static_cast<int64_t>(found.count) == std::count_if(values.begin(), values.end(), is_of_kind));
    EXPECT(found.count == 0 || (found.first() == first && found.sampled() == first && found.operand(0) == first));
  }
}

}  // namespace

void test_scans() {
  // One element; packs and a tail; whole packs; a grid that strides.
  for (const auto& [rows, width] : {std::pair{1, 1}, {7, 5}, {16, 8}, {3001, 3}}) {
    for (const bool is_transposed : {false, true}) {
      for (const Plant plant : {Plant::kNothing, Plant::kValues}) {
        for (const Dtype dtype : {Dtype::kHalf, Dtype::kFloat, Dtype::kDouble}) {
          begin_case("blocks_per_multiprocessor=1", "dtype, rows, transposed, plant", dtype, rows, is_transposed,
                     plant);
          compare_index_scan(rows, width, is_transposed, plant, dtype != Dtype::kFloat);
          compare_value_scan(dtype, rows, width, is_transposed, plant, below(2) ? Finite::kNan : Finite::kAll);
          compare_census(dtype, rows, width, is_transposed, plant);
        }
      }
    }
  }
}

}  // namespace kernel_test
