// Notes which kernels start and where their atomics go, and lets a test change the thresholds.
#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>
#include <unordered_map>
#include <vector>

#include "cuda/tuning.h"
#include "simulator.h"

namespace {

bool is_profiling = false;
std::vector<std::pair<const void*, unsigned>> launches;
std::unordered_map<const void*, int64_t> atomics;

}  // namespace

void sim::note_launch(const void* kernel, unsigned blocks) {
  if (is_profiling) launches.emplace_back(kernel, blocks);
}

void sim::note_atomic(const void* address) {
  if (is_profiling) ++atomics[address];
}

void sim_profile(bool is_on) {
  is_profiling = is_on;
  if (is_on) sim::seed(1);  // the count of atomics depends on the order of the blocks
  launches.clear();
  atomics.clear();
}

bool sim_profiled_launch(size_t number, int64_t* offset, int64_t* blocks) {
  Dl_info library;
  if (number >= launches.size() || dladdr(launches[number].first, &library) == 0) return false;
  *offset = static_cast<const char*>(launches[number].first) - static_cast<const char*>(library.dli_fbase);
  *blocks = launches[number].second;
  return true;
}

int64_t sim_profiled_atomics() {
  int64_t total = 0;
  for (const auto& [address, count] : atomics) total += count;
  return total;
}

int64_t sim_profiled_atomics_on_the_busiest_address() {
  int64_t most = 0;
  for (const auto& [address, count] : atomics) most = std::max(most, count);
  return most;
}

const char* sim_tune(const char* changes) try {
  safeops::cuda::tuning() = safeops::cuda::Tuning::parse(changes);
  return nullptr;
} catch (const std::runtime_error& error) {
  static std::string refusal;
  return (refusal = error.what()).c_str();
}
