#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cuda/tuning.h"

namespace safeops::cuda {
namespace {

struct Threshold {
  std::string_view name;
  int64_t* value;
  int64_t lowest, highest;
};

void change(Tuning& tuning, std::string_view setting) {
#define SAFEOPS_ENTRY(name, value, lowest, highest) {#name, &tuning.name, lowest, highest},
  const Threshold thresholds[] = {SAFEOPS_THRESHOLDS(SAFEOPS_ENTRY)};
#undef SAFEOPS_ENTRY
  const size_t equals = std::min(setting.find('='), setting.size());
  const std::string refusal = "safeops: SAFEOPS_CUDA_TUNING has '" + std::string(setting) + "', but ";
  std::string names;
  for (const Threshold& threshold : thresholds) {
    names += (names.empty() ? "" : ", ") + std::string(threshold.name);
    if (threshold.name != setting.substr(0, equals)) continue;
    const char* const end = setting.data() + setting.size();
    int64_t value = -1;
    const char* const stop = std::from_chars(setting.data() + std::min(equals + 1, setting.size()), end, value).ptr;
    if (stop != end || value < threshold.lowest || value > threshold.highest) {
      throw std::runtime_error(refusal + "that takes a whole number from " + std::to_string(threshold.lowest) + " to " +
                               std::to_string(threshold.highest));
    }
    *threshold.value = value;
    return;
  }
  throw std::runtime_error(refusal + "the thresholds are " + names);
}

}  // namespace

Tuning Tuning::parse(std::string_view changes) {
  Tuning tuning;
  while (!changes.empty()) {
    const size_t comma = std::min(changes.find(','), changes.size());
    change(tuning, changes.substr(0, comma));
    changes.remove_prefix(std::min(comma + 1, changes.size()));
  }
  return tuning;
}

Tuning& tuning() {
  static Tuning current = [] {
    const char* const changes = std::getenv("SAFEOPS_CUDA_TUNING");
    return Tuning::parse(changes ? changes : "");
  }();
  return current;
}

}  // namespace safeops::cuda
