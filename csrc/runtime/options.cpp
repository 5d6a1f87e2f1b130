#include "runtime/options.h"

#include <algorithm>
#include <atomic>
#include <vector>

#include "runtime/fork_safe_mutex.h"
#include "runtime/host.h"

namespace safeops::runtime {
namespace {

struct Block {
  uintptr_t name;
  Options options;
};

Options defaults{OnFault::kRaise, FiniteMode::kAuto};
std::vector<Block>& blocks = *new std::vector<Block>;  // never freed: a daemon thread may use it during exit
// What those two come to, for calls to read without a lock.
std::atomic<OnFault> merged_on_fault{OnFault::kRaise};
std::atomic<FiniteMode> merged_finite{FiniteMode::kAuto};
std::atomic<int> collect_depth{0};

OnFault as_default(OnFault on_fault) { return on_fault == OnFault::kRaiseByKeyword ? OnFault::kRaise : on_fault; }

template <class Change>
void change_options(const Change& change) {
  const std::lock_guard lock(fork_safe_mutex<Block>());
  change();
  Options merged = defaults;
  for (const Block& block : blocks) merged = block.options.over(merged);
  merged_on_fault = as_default(*merged.on_fault);
  merged_finite = *merged.finite;
}

[[gnu::noinline]] Options options_of_scope(Options of_process) {
  Options options;
  if (const ScopePtr innermost = owned_scope()) {
    innermost->any_open([&](const Scope& scope) { return options = options.over(scope.options), false; });
  }
  options = options.over(of_process);
  return {as_default(*options.on_fault), options.finite};
}

// A task does not share the collect() of the one that started it, once it has a block of its own.
bool collects(const Scope* scope) {
  return scope->any_open([&](const Scope& each) { return each.task == scope->task && each.collects; });
}

// Of kind kCollect, or else only with the scope that takes the fault.
Destination nearest_collector(const Scope* scope) {
  if (scope) return {collects(scope) ? Destination::kCollect : Destination::kDefer, 0, scope->id};
  const int depth = collect_depth;
  return {depth > 0 ? Destination::kCollect : Destination::kDefer, depth};
}

Destination nearest_collector(OnFault on_fault, Finder finder) {
  if (finder == Finder::kGraph) return {Destination::kDefer};
  if (on_fault != OnFault::kRaiseByKeyword || finder != Finder::kCall) return nearest_collector(owned_scope().get());
  const ScopePtr scope = current_scope();
  return scope ? nearest_collector(scope.get()) : Destination{Destination::kDefer};
}

}  // namespace

Options options_in_force() {
  const Options of_process{merged_on_fault.load(), merged_finite.load()};
  return is_any_scope_owned() ? options_of_scope(of_process) : of_process;
}

void configure(const Options& options) {
  change_options([&] { defaults = options.over(defaults); });
}

void enter_block(uintptr_t block, const Options& options) {
  change_options([&] { blocks.push_back({block, options}); });
}

void leave_block(uintptr_t block) {
  const auto is_it = [&](const Block& each) { return each.name == block; };
  change_options([&] { blocks.erase(std::remove_if(blocks.begin(), blocks.end(), is_it), blocks.end()); });
}

void set_collect_depth(int depth) { collect_depth = depth; }

Interception& interception() {
  thread_local Interception state;
  return state;
}

Destination destination_for(OnFault on_fault, Finder finder) {
  constexpr Destination kRaised{Destination::kRaise};
  const bool says_raise = as_default(on_fault) == OnFault::kRaise;
  if (finder == Finder::kCall && says_raise && collect_depth == 0 && !is_any_scope_owned()) return kRaised;
  const Destination nearest = nearest_collector(on_fault, finder);
  const bool is_collected = nearest.kind == Destination::kCollect;
  if (finder == Finder::kCall && ((says_raise && !is_collected) || interception().must_raise)) return kRaised;
  if (on_fault == OnFault::kWarn && !is_collected) return {Destination::kWarn, 0, nearest.scope};
  const Deferral deferral = host().prepare_to_defer();
  if (finder == Finder::kCall && deferral < (is_collected ? Deferral::kToBlocks : Deferral::kAllowed)) return kRaised;
  return nearest;
}

Destination destination_of_replay(const Destination& captured, const Scope* reader) {
  const Destination nearest = nearest_collector(reader);
  return nearest.kind == Destination::kCollect ? nearest : Destination{captured.kind, 0, nearest.scope};
}

}  // namespace safeops::runtime
