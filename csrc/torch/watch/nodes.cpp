#include "torch/watch/nodes.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include "runtime/fork_safe_mutex.h"
#include "torch/guard/state.h"
#include "torch/spec.h"

namespace safeops::watch {
namespace {

constexpr size_t kMostMakers = 1 << 15;

// Few are ever asked for, so the Call is made then.
struct Nodes {
  uint64_t thread, begin, end;
  Text op, location;
  WatchedCall::Kind kind;
  std::optional<NodeId> running_node;
};

std::vector<Nodes>& makers = *new std::vector<Nodes>;  // a ring
size_t makers_noted = 0;

}  // namespace

std::optional<NodeId> running_node(std::string* name) {
  const auto node = torch::autograd::get_current_node();
  if (!node || guard::is_recomputing()) return std::nullopt;
  if (name) *name = node->name();
  return NodeId{node->thread_id(), node->sequence_nr()};
}

void note_nodes(uint64_t begin, uint64_t end, const Text& op, WatchedCall::Kind kind, Text location) {
  if (!location) location = ops::interpreter::location_of_watched_call();
  Nodes nodes{at::RecordFunction::currentThreadId(), begin, end, op, std::move(location), kind, running_node()};
  const std::lock_guard lock(runtime::fork_safe_mutex<Nodes>());
  if (makers.size() < kMostMakers) makers.emplace_back();
  std::swap(makers[makers_noted++ % kMostMakers], nodes);
}

WatchedCallPtr maker_of(NodeId node) {
  const std::lock_guard lock(runtime::fork_safe_mutex<Nodes>());
  for (size_t age = 1; age <= makers.size(); ++age) {
    const Nodes& made = makers[(makers_noted - age) % kMostMakers];
    if (made.thread == node.thread && made.begin <= node.sequence && node.sequence < made.end) {
      return std::make_shared<WatchedCall>(WatchedCall{made.op, made.kind, made.location, made.running_node});
    }
  }
  return nullptr;
}

void forget_nodes() {
  const std::lock_guard lock(runtime::fork_safe_mutex<Nodes>());
  makers = std::vector<Nodes>();
  makers_noted = 0;
}

}  // namespace safeops::watch
