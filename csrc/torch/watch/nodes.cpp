#include "torch/watch/nodes.h"

#include <ATen/record_function.h>

#include "runtime/fork_safe_mutex.h"

namespace safeops::watch {
namespace {

constexpr size_t kMostMakers = 1 << 15;

struct Maker {
  uint64_t thread, begin, end;
  CallPtr call;
};

std::vector<Maker>& makers = *new std::vector<Maker>;  // a ring
size_t makers_noted = 0;

}  // namespace

void note_nodes(uint64_t begin, uint64_t end, CallPtr call) {
  Maker maker{at::RecordFunction::currentThreadId(), begin, end, std::move(call)};
  const std::lock_guard lock(runtime::fork_safe_mutex<Maker>());
  if (makers.size() < kMostMakers) makers.emplace_back();
  std::swap(makers[makers_noted++ % kMostMakers], maker);
}

CallPtr maker_of(NodeId node) {
  const std::lock_guard lock(runtime::fork_safe_mutex<Maker>());
  for (size_t age = 1; age <= makers.size(); ++age) {
    const Maker& maker = makers[(makers_noted - age) % kMostMakers];
    if (maker.thread == node.thread && maker.begin <= node.sequence && node.sequence < maker.end) return maker.call;
  }
  return nullptr;
}

void forget_nodes() {
  const std::lock_guard lock(runtime::fork_safe_mutex<Maker>());
  makers = std::vector<Maker>();
  makers_noted = 0;
}

}  // namespace safeops::watch
