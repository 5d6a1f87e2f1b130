// The integers that the raw ops exchange with Python. module.cpp exports every one.
#pragma once

#include <optional>

#include "core/tally.h"

namespace safeops::bindings {

// Packed into one argument, since each argument costs dispatch time.
enum Flag : int64_t {
  kReportsIndices = 1 << 0,
  kRejectsNan = 1 << 1,
  kRejectsInfinity = 1 << 2,
  kScansFirst = 1 << 3,
  kOrdered = 1 << 4,
  kCaptured = 1 << 5,  // Python keeps this call's context for good
  kWraps = 1 << 6,
  kExcusesSkipped = 1 << 7,
  kMean = 1 << 8,
};
// An Action sits above the flags.
inline constexpr int kActionShift = 12;

// `route` is 0 to wait, or else context << kContextShift | record.
inline constexpr int kContextShift = 16;

// A positive status is the size of a workspace to call again with. Python allocates it, so that
// running out of memory raises torch's own error.
enum Status : int64_t {
  kDone = 0,
  kFaulted = -1,    // see last_fault()
  kCapturing = -2,  // nothing ran: call again with a route and kCaptured
};

// The fault of this thread's latest call that returned kFaulted.
std::optional<Fault>& last_fault();

}  // namespace safeops::bindings
