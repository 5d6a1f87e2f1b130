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

template <class Change>
void change_options(const Change& change) {
  const std::lock_guard lock(fork_safe_mutex<Block>());
  change();
  Options merged = defaults;
  for (const Block& block : blocks) merged = block.options.over(merged);
  merged_on_fault = *merged.on_fault;
  merged_finite = *merged.finite;
}

}  // namespace

Options options_in_force() { return {merged_on_fault.load(), merged_finite.load()}; }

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
  const int depth = finder == Finder::kGraph ? 0 : collect_depth.load();
  if (finder == Finder::kCall && ((on_fault == OnFault::kRaise && depth == 0) || interception().must_raise)) {
    return kRaised;
  }
  if (on_fault == OnFault::kWarn && depth == 0) return {Destination::kWarn};
  const Deferral deferral = host().prepare_to_defer();
  if (finder == Finder::kCall && deferral < (depth > 0 ? Deferral::kToBlocks : Deferral::kAllowed)) return kRaised;
  return {depth > 0 ? Destination::kCollect : Destination::kDefer, depth};
}

Destination destination_of_replay(const Destination& captured) {
  const int depth = collect_depth;
  return depth > 0 ? Destination{Destination::kCollect, depth} : captured;
}

}  // namespace safeops::runtime
