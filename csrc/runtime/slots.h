// Remembers the launches that did not wait, so that a fault read later can be explained.
//
// A launch carries two numbers. Its slot, one for each site, is where the device keeps a fault. Its
// context names everything else about the launch, shapes included, and comes back with the fault.
#pragma once

#include "runtime/host.h"

namespace safeops::runtime {

struct SlotLimits {
  int slots = kDeferredSlots;
  size_t contexts = 16384;  // and as many again for the launches that graphs have captured
};

// Sites past the size of the pool share these, one for each kind of destination.
inline constexpr int kSharedSlots = Destination::kCollect + 1;

// A scope never shares a slot, or its fault could become another's repeat. So it may get none.
std::optional<Slot> assign_slot(const Destination& destination, const std::string& site, const std::string& operands,
                                bool is_captured);
// `fault` was read from a slot that assign_slot gave.
Report identify(const Fault& fault, int device, const Scope* reader);

// A scope gets slots only between these two calls. Another thread may launch for it even as it closes, so its slots go
// to the next scope only once a drain has covered each of its launches.
void lend_slots(uint64_t scope);
SAFEOPS_API void release_slots(uint64_t scope);
// The launch for which assign_slot gave this scope a slot is on its stream, or has failed.
void end_launch(uint64_t scope);
// Around a drain of every device. The second takes what the first returned, and is not called if the drain fails.
uint64_t begin_drain();
void end_drain(uint64_t drain);

// Forgets every launch, as a forked child must.
SAFEOPS_API void reset_slots(const SlotLimits& limits);
SAFEOPS_API size_t remembered_contexts();
SAFEOPS_API size_t remembered_scopes();
SAFEOPS_API bool has_graphs();

// Whether a launch that an optimizer step must wait for may be in flight. A graph's replay always may.
SAFEOPS_API bool may_hold_deferred_faults();
SAFEOPS_API void set_may_hold_deferred_faults(bool may_hold);

}  // namespace safeops::runtime
