#pragma once

#include <pthread.h>

#include <mutex>

namespace safeops::runtime {

// One mutex for each Tag. A fork waits for it, so that the child never finds it held by a thread that it lacks.
template <class Tag>
std::mutex& fork_safe_mutex() {
  static std::mutex mutex;
  constexpr auto unlock = [] { mutex.unlock(); };
  [[maybe_unused]] static const int registered = pthread_atfork([] { mutex.lock(); }, unlock, unlock);
  return mutex;
}

}  // namespace safeops::runtime
