// Decides what becomes of a stock call under the guard. See Note [The guard's entries].
#pragma once

#include "torch/guard/call.h"

namespace safeops::guard {

// The options in force, as they apply to one call.
struct Policy {
  Policy(const Rule& rule, bool is_capturing);

  bool applies = false;
  bool goes_on = false;        // past a fault, so stock must not be handed one
  bool checks_values = false;  // more than `finite="auto"` does
  bool is_backward = false;
  bool is_rerun = false;
  runtime::Options options;

  bool replaces_stock() const { return goes_on || checks_values; }
  void apply_to(GuardedCall& call) const;
};

// Other people's code moves masks and placeholders on purpose, so "auto" checks the values of lookups alone.
FiniteMode finite_for(const Rule& rule, FiniteMode in_force, bool is_backward);

// Under this, stock's calls are parts of one that has been checked.
class Intercepting {
 public:
  Intercepting() : before_(std::exchange(runtime::interception(), {.is_on = true})) {}
  ~Intercepting() { runtime::interception() = before_; }

 private:
  runtime::Interception before_;
};

// Reports, and waits if a fault is to be raised. No dispatch mode sees it, since a selective checkpoint needs both of
// its runs to make the same calls.
void scan(GuardedCall& call);

// Each of these finishes the call.
void intercept_above_autograd(GuardedCall& call);
void intercept_beneath_autograd(GuardedCall& call);
void intercept_above_vmap(GuardedCall& call);

}  // namespace safeops::guard
