// Remembers the launches that did not wait, so that a fault read later can be explained.
//
// A launch carries two numbers. Its slot, one for each site, is where the device keeps a fault. Its
// context names everything else about the launch, shapes included, and comes back with the fault.
#pragma once

#include "runtime/host.h"

namespace safeops::runtime {

struct SlotLimits {
  int slots = kDeferredSlots;
  size_t contexts = 16384;
};

// Sites past the size of the pool share these, one for each kind of destination.
inline constexpr int kSharedSlots = Destination::kCollect + 1;

// A scope never shares a slot, or its fault could become another's repeat. So it may get none.
std::optional<Slot> assign_slot(const Destination& destination, const std::string& site, const std::string& operands,
                                bool is_captured);
// `fault` was read from a slot that assign_slot gave.
Report identify(const Fault& fault, const Scope* reader);
// Once the scope has closed, and its faults have been read.
SAFEOPS_API void release_slots(uint64_t scope);

// Forgets every launch, as a forked child must.
SAFEOPS_API void reset_slots(const SlotLimits& limits);
SAFEOPS_API size_t remembered_contexts();
SAFEOPS_API bool has_graphs();

// Whether a launch that an optimizer step must wait for may be in flight. A graph's replay always may.
SAFEOPS_API bool may_hold_deferred_faults();
SAFEOPS_API void set_may_hold_deferred_faults(bool may_hold);

}  // namespace safeops::runtime
