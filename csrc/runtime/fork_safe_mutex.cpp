#include "runtime/fork_safe_mutex.h"

#include <pthread.h>

#include <algorithm>
#include <vector>

namespace safeops::runtime {
namespace {

std::mutex registering;

std::vector<std::mutex*>& registered() {
  static auto& mutexes = *new std::vector<std::mutex*>;  // never freed: a daemon thread may fork during exit
  return mutexes;
}

// A thread may hold one and want another, so this waits only while it holds none, as std::lock does.
void lock_all() {
  registering.lock();
  std::vector<std::mutex*>& all = registered();
  while (!all.empty()) {
    all.front()->lock();
    const auto busy = std::find_if(all.begin() + 1, all.end(), [](std::mutex* each) { return !each->try_lock(); });
    if (busy == all.end()) return;
    std::for_each(all.begin(), busy, [](std::mutex* each) { each->unlock(); });
    std::iter_swap(all.begin(), busy);
  }
}

void unlock_all() {
  for (std::mutex* each : registered()) each->unlock();
  registering.unlock();
}

}  // namespace

bool hold_across_forks(std::mutex& mutex) {
  static const bool has_handlers = pthread_atfork(lock_all, unlock_all, unlock_all) == 0;
  const std::lock_guard lock(registering);
  registered().push_back(&mutex);
  return has_handlers;
}

}  // namespace safeops::runtime
