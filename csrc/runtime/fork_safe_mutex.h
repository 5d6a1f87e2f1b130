#pragma once

#include <mutex>

#include "core/export.h"

namespace safeops::runtime {

SAFEOPS_API bool hold_across_forks(std::mutex& mutex);

namespace detail {

template <class Tag>
struct ForkSafe {
  static inline std::mutex mutex;
  // At load time. A child that was forked during a first use would wait for that to end, for ever.
  static inline const bool is_registered = hold_across_forks(mutex);
};

}  // namespace detail

// One mutex for each Tag. A fork waits for it, so that the child never finds it held by a thread that it lacks.
// Whoever forks has the GIL, so a holder must wait neither for that nor for a device.
template <class Tag>
std::mutex& fork_safe_mutex() {
  static_cast<void>(&detail::ForkSafe<Tag>::is_registered);
  return detail::ForkSafe<Tag>::mutex;
}

}  // namespace safeops::runtime
