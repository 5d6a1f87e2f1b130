// What the suites share. Each runs kernels on device memory that the host cannot touch, against plain loops.
#pragma once

#include <cmath>
#include <random>

#include "core/gpu.h"
#include "core/layout.h"
#include "device_array.h"

#define EXPECT(condition) \
  if (!(condition)) throw std::runtime_error(__FILE__ ":" + std::to_string(__LINE__) + ": expected " #condition)

namespace kernel_test {

using namespace safeops;

// Threads that store to one address are a race to the detector, even if they all store the same.
#if defined(SIM_DETECTS_RACES)
inline constexpr bool kDetectsRaces = true;
#else
inline constexpr bool kDetectsRaces = false;
#endif

enum class Plant { kNothing, kIndices, kValues, kOffsets, kScales };

inline std::mt19937 randomness(7);
inline std::string current_case;

inline int64_t below(int64_t limit) { return randomness() % limit; }

// Picks a device, changes the thresholds, and names the case for a failure's message.
template <class... Values>
void begin_case(const char* tuning, const char* names, Values... values) {
  current_case = names;
  ((current_case += " " + std::to_string(static_cast<int64_t>(values))), ...);
  current_case += std::string(" ") + tuning;
  cudaSetDevice(below(sim::kDevices));
  cuda::tuning() = cuda::Tuning::parse(tuning);
}

// With no slot, these borrow one and wait. The first gives the job a workspace of rubbish.
std::optional<Fault> run_job(const Job& job, Slot slot = {}, int stream = 0);
std::optional<Fault> run_job_in(char* workspace, const Job& job, Slot slot = {}, int stream = 0);

using Numbers = std::vector<double>;
using Indices = std::vector<int64_t>;

// From `low` to `high`, so that sums are exact in any order.
Numbers whole_numbers(int64_t count, int low = -2, int high = 2);
// Half of them are 0, so that some runs are long.
Indices skewed_indices(int64_t count, int64_t size);
// Overwrites three with values that are out of range, even if negative ones count from the end.
void plant_bad_indices(Indices& indices, int64_t size, Dtype dtype);
inline Dtype any_index_dtype() { return below(2) ? Dtype::kInt64 : Dtype::kInt32; }

// Contiguous.
class DeviceTensor {
 public:
  DeviceTensor(Dtype dtype, const Numbers& values, const Indices& sizes);
  DeviceTensor(Dtype dtype, const Indices& values, const Indices& sizes)
      : DeviceTensor(dtype, Numbers(values.begin(), values.end()), sizes) {}
  // For an output. It holds a number that no result is.
  DeviceTensor(Dtype dtype, const Indices& sizes);

  char* data() const { return bytes_.bytes(); }
  int element_size() const;
  View view() const {
    return {data(), static_cast<int>(sizes_.size()), sizes_.data(), strides_.data(), element_size()};
  }
  IndexArray as_indices() const { return {data(), dtype_ == Dtype::kInt64}; }

  Numbers read() const;
  // Once they are rounded to its dtype. A NaN equals a NaN.
  bool holds(const Numbers& expected) const;

 private:
  Dtype dtype_;
  Indices sizes_, strides_;
  DeviceArray<char> bytes_;
};

// The fault that a loop expects: the first kind that it notes anything of, and that kind's first offender.
class Offenders {
 public:
  void note(FaultKind kind, int64_t position, int64_t index, int64_t times = 1);
  bool any() const { return count_ > 0; }
  bool match(const std::optional<Fault>& fault) const;

 private:
  FaultKind kind_ = kFaultKinds;
  int64_t count_ = 0, position_ = 0, index_ = 0;
};

// One for each file.
void test_bags();
void test_error_slots();
void test_groups();
void test_loss();
void test_planner();
void test_scans();
void test_scatters();
void test_tasks();

}  // namespace kernel_test
