// Whether the guard is on, and what it still owes to the calls that went on past a fault.
//
// Note [Saved bad indices]
//
// Under checkpointing, transforms and subclasses, stock's autograd saves the very index that a call survived. Its
// backward, and any recomputation, must go on past it too: in silence, since it has been reported, and even if the
// guard is off by then. So the node of such a call is marked.
#pragma once

#include <atomic>
#include <functional>

#include "runtime/scopes.h"
#include "torch/indexing.h"

namespace safeops::guard {

enum State : uint8_t {
  kOn = 1,           // for the whole process
  kHasGoneOn = 2,    // some call did not wait to raise
  kHasSurvived = 4,  // and some fault was not raised on the spot
  kOnInSomeScope = 8,
  kQuotesStock = 16,
};
inline std::atomic<uint8_t> state{0};

inline void set_state(State bit, bool is_set) {
  if (static_cast<bool>(state & bit) != is_set) is_set ? state |= bit : state &= ~bit;
}

// For this thread or task.
inline bool is_on(uint8_t now = state) {
  return now & kOn || (now & kOnInSomeScope && runtime::is_in_scope_that(&runtime::Scope::guards));
}

bool in_backward();
bool is_in_node(std::string_view name);
bool saved_tensors_are_hooked();
// In backward, whether a checkpoint is running a part of the forward pass again.
bool is_recomputing();

// If there is an `is_bad`, the gradient of the second input becomes 0 wherever that says.
void mark_as_gone_on(const at::Tensor& result, std::function<at::Tensor()> is_bad);

enum class Rerun { kNo, kDerivative, kRecomputation };
// Whether this thread is working on arguments that a forward call checked, and may have survived.
Rerun rerun(bool would_raise);

}  // namespace safeops::guard
