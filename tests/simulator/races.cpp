// Takes the place of ThreadSanitizer's runtime. Two accesses race if they come from different
// threads of one launch, one writes, they are not both atomic, and no barrier lies between them.
#include <unordered_map>
#include <utility>

#include "simulator.h"

namespace sim {
namespace {

// Two witnesses of each kind of access are enough to know whether any other thread made one.
struct Witnesses {
  Actor actors[2];
  int count = 0;

  static bool are_unordered(const Actor& a, const Actor& b) {
    return a.block != b.block || (a.thread != b.thread && a.barriers_passed == b.barriers_passed);
  }
  bool race_with(const Actor& actor) const {
    return (count > 0 && are_unordered(actors[0], actor)) || (count > 1 && are_unordered(actors[1], actor));
  }
  void add(const Actor& actor) {
    if (count > 0 && are_unordered(actors[0], actor)) {
      actors[1] = actor;
      count = 2;
    } else {
      actors[0] = actor;
      count = std::max(count, 1);
    }
  }
};

struct History {
  Witnesses reads, writes, atomics;
};

std::unordered_map<const char*, History> global_histories, shared_histories;

}  // namespace

void forget_accesses() { global_histories.clear(); }

void forget_shared_accesses() { shared_histories.clear(); }

void note_access([[maybe_unused]] const void* address, [[maybe_unused]] size_t bytes, [[maybe_unused]] bool writes,
                 [[maybe_unused]] bool is_atomic) {
#if defined(SIM_DETECTS_RACES)
  const Actor* actor = observed;
  if (actor == nullptr) return;
  observed = nullptr;
  // The built-in variables change only between threads.
  if (!is_on_fiber_stack(address) && address != &threadIdx && address != &blockIdx) {
    auto& histories = is_shared_memory(address) ? shared_histories : global_histories;
    for (size_t byte = 0; byte < bytes; ++byte) {
      History& history = histories[static_cast<const char*>(address) + byte];
      if (history.writes.race_with(*actor) || (writes && history.reads.race_with(*actor)) ||
          (!is_atomic && history.atomics.race_with(*actor))) {
        fail("data race");
      }
      (is_atomic ? history.atomics : writes ? history.writes : history.reads).add(*actor);
    }
  }
  observed = actor;
#endif
}

}  // namespace sim

#if defined(SIM_DETECTS_RACES)
extern "C" {

// A volatile store is how a kernel sets a host flag: any number of threads may do it.
#define SIM_HOOKS(bytes)                                                                   \
  void __tsan_read##bytes(void* at) { sim::note_access(at, bytes, false, false); }         \
  void __tsan_write##bytes(void* at) { sim::note_access(at, bytes, true, false); }         \
  void __tsan_volatile_read##bytes(void* at) { sim::note_access(at, bytes, false, true); } \
  void __tsan_volatile_write##bytes(void* at) { sim::note_access(at, bytes, true, true); }
SIM_HOOKS(1)
SIM_HOOKS(2)
SIM_HOOKS(4)
SIM_HOOKS(8)
SIM_HOOKS(16)

void __tsan_read_range(void* at, size_t bytes) { sim::note_access(at, bytes, false, false); }
void __tsan_write_range(void* at, size_t bytes) { sim::note_access(at, bytes, true, false); }
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
}
#endif
