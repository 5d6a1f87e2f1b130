#include "harness.h"

#include <cstdio>
#include <map>
#include <numeric>

namespace kernel_test {
namespace {

template <class Body>
void with_type(Dtype dtype, const Body& body) {
  switch (dtype) {
    case Dtype::kInt8: return body(int8_t{});
    case Dtype::kInt32: return body(int32_t{});
    case Dtype::kInt64: return body(int64_t{});
    case Dtype::kHalf: return body(Half{});
    case Dtype::kBFloat16: return body(BFloat16{});
    case Dtype::kFloat: return body(float{});
    case Dtype::kDouble: return body(double{});
    default: throw std::runtime_error("the tests have no such dtype");
  }
}

std::vector<char> encoded(Dtype dtype, const Numbers& values) {
  std::vector<char> bytes;
  with_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    bytes.resize(values.size() * sizeof(T));
    for (size_t i = 0; i < values.size(); ++i) store(&bytes[i * sizeof(T)], narrow<T>(static_cast<Wide<T>>(values[i])));
  });
  return bytes;
}

Numbers decoded(Dtype dtype, const std::vector<char>& bytes) {
  Numbers values;
  with_type(dtype, [&](auto zero) {
    for (size_t at = 0; at < bytes.size(); at += sizeof zero) values.push_back(widen(load<decltype(zero)>(&bytes[at])));
  });
  return values;
}

int64_t product(const Indices& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
}

}  // namespace

std::optional<Fault> run_job_in(char* workspace, const Job& job, Slot slot, int stream_number) {
  const Gpu& gpu = cuda::gpu();
  Stream stream{0, current_stream(stream_number)};
  cudaGetDevice(&stream.device);
  if (slot.kind == Slot::kNone) slot = {Slot::kBorrowed, gpu.borrow_slot(stream.device)};
  gpu.enqueue(job, stream, slot, workspace);
  return slot.kind == Slot::kBorrowed ? gpu.wait(stream, slot.number) : std::nullopt;
}

std::optional<Fault> run_job(const Job& job, Slot slot, int stream) {
  const size_t bytes = cuda::gpu().workspace_bytes(job);
  if (bytes == 0) return run_job_in(nullptr, job, slot, stream);
  return run_job_in(DeviceArray(std::vector<char>(bytes, -1)).bytes(), job, slot, stream);
}

Numbers whole_numbers(int64_t count, int low, int high) {
  Numbers values(count);
  for (double& value : values) value = low + below(high - low + 1);
  return values;
}

Indices skewed_indices(int64_t count, int64_t size) {
  Indices indices(count);
  for (int64_t& index : indices) index = below(2) ? below(size) : 0;
  return indices;
}

void plant_bad_indices(Indices& indices, int64_t size, Dtype dtype) {
  const bool is_wide = dtype == Dtype::kInt64;
  for (const int64_t bad : {is_wide ? INT64_MIN : INT32_MIN, is_wide ? int64_t{1} << 32 : -size - 1, size}) {
    indices[below(indices.size())] = bad;
  }
}

DeviceTensor::DeviceTensor(Dtype dtype, const Numbers& values, const Indices& sizes)
    : dtype_(dtype), sizes_(sizes), strides_(sizes.size(), 1), bytes_(encoded(dtype, values)) {
  EXPECT(product(sizes) == static_cast<int64_t>(values.size()));
  for (int dim = static_cast<int>(sizes.size()) - 1; dim > 0; --dim) strides_[dim - 1] = strides_[dim] * sizes[dim];
}

DeviceTensor::DeviceTensor(Dtype dtype, const Indices& sizes)
    : DeviceTensor(dtype, Numbers(product(sizes), -30000), sizes) {}

int DeviceTensor::element_size() const { return encoded(dtype_, {0}).size(); }

Numbers DeviceTensor::read() const { return decoded(dtype_, bytes_.read()); }

bool DeviceTensor::holds(const Numbers& expected) const {
  const Numbers actual = read(), rounded = decoded(dtype_, encoded(dtype_, expected));
  const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
  return std::equal(actual.begin(), actual.end(), rounded.begin(), rounded.end(), same);
}

void Offenders::note(FaultKind kind, int64_t position, int64_t index, int64_t times) {
  if (kind > kind_) return;
  if (kind < kind_) count_ = 0;
  if (count_ == 0 || position < position_) {
    position_ = position;
    index_ = index;
  }
  kind_ = kind;
  count_ += times;
}

bool Offenders::match(const std::optional<Fault>& fault) const {
  if (!fault) return !any();
  const FaultRecord& tally = fault->tally;
  return fault->kind == kind_ && tally.count == count_ && tally.first.position == position_ &&
         tally.first.index == index_;
}

}  // namespace kernel_test

int main(int count, char** arguments) try {
  using namespace kernel_test;
  const std::map<std::string, void (*)()> suites = {{"bags", test_bags},         {"error_slots", test_error_slots},
                                                    {"groups", test_groups},     {"loss", test_loss},
                                                    {"planner", test_planner},   {"scans", test_scans},
                                                    {"scatters", test_scatters}, {"tasks", test_tasks}};
  current_case = "usage: kernel_test SUITE";
  EXPECT(count == 2 && suites.count(arguments[1]));
  current_case = arguments[1];
  cudaSetDevice(1);
  sim_profile(true);
  suites.at(arguments[1])();
  // Each launch's kernel, as its offset in this program.
  int64_t offset, blocks;
  for (size_t launch = 0; sim_profiled_launch(launch, &offset, &blocks); ++launch) {
    std::printf("%lld\n", static_cast<long long>(offset));
  }
  std::puts("passed");
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s: %s\n", kernel_test::current_case.c_str(), error.what());
  return 1;
}
