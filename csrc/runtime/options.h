// The options in force, and the one place that decides what becomes of a fault.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/export.h"

namespace safeops::runtime {

// A call whose own keyword says "raise" is left alone by another thread's collect(). Options in force never say so.
enum class OnFault : uint8_t { kRaise, kDefer, kWarn, kRaiseByKeyword };
enum class FiniteMode : uint8_t { kAuto, kAll, kNan, kOff };
inline constexpr std::string_view kOnFaultChoices[] = {"raise", "defer", "warn"};
// As a call's argument, and so in a traced graph.
inline constexpr std::string_view kOnFaultNames[] = {"raise_by_default", "defer", "warn", "raise"};
inline constexpr std::string_view kFiniteNames[] = {"auto", "all", "nan", "off"};

struct Options {
  std::optional<OnFault> on_fault;
  std::optional<FiniteMode> finite;

  Options over(const Options& weaker) const {
    return {on_fault ? on_fault : weaker.on_fault, finite ? finite : weaker.finite};
  }
};

// Those of the current scope, over the process's. Every field of the result is set.
SAFEOPS_API Options options_in_force();
// The rest are process-wide.
SAFEOPS_API void configure(const Options& defaults);
SAFEOPS_API void enter_block(uintptr_t block, const Options& options);
// Threads may leave blocks in any order, and a block that was never entered is ignored.
SAFEOPS_API void leave_block(uintptr_t block);
// How many collect() blocks are open.
SAFEOPS_API void set_collect_depth(int depth);

// Whether this thread is inside a call that has been checked, which the guard then leaves alone.
struct Interception {
  bool is_on = false;
  bool must_raise = false;  // stock's kernel comes next, and cannot go on past a fault
};
SAFEOPS_API Interception& interception();

struct Destination {
  enum Kind { kDefer, kWarn, kCollect, kRaise };

  Kind kind;
  int collect_depth = 0;  // of the process-wide block that takes it
  uint64_t scope = 0;     // or the id of the Scope that does
};

// Whether the finder of a fault is able to raise it.
enum class Finder {
  kCall,
  kWatch,  // it finds faults after the fact
  kGraph,  // it cannot wait, and outlives the collect() block that it was captured in
};

SAFEOPS_API Destination destination_for(OnFault on_fault, Finder finder = Finder::kCall);
// A replay's fault goes to the collect() block that is open when it is read, and to the scope of its `reader`.
struct Scope;
Destination destination_of_replay(const Destination& captured, const Scope* reader);

}  // namespace safeops::runtime
