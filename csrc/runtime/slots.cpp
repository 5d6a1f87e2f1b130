#include "runtime/slots.h"

#include <algorithm>
#include <list>
#include <unordered_map>

#include "runtime/fork_safe_mutex.h"

namespace safeops::runtime {
namespace {

// A context ends in its slot's number, which still says something once the context is forgotten.
constexpr int kSlotBits = 16;

struct Context {
  std::string key;  // the destination, the site and the operands, each ended by a line break
  Destination destination;
  Slot slot;

  Report report(const Fault& fault) const {
    const size_t site = key.find('\n') + 1, operands = key.find('\n', site) + 1;
    return {fault, destination, key.substr(site, operands - site), key.substr(operands)};
  }
};

class SlotTable {
 public:
  explicit SlotTable(const SlotLimits& limits) : limits_(limits) {}

  Slot assign(const Destination& destination, std::string key, size_t site_end, bool is_captured) {
    auto& index = is_captured ? captured_index_ : recent_index_;
    std::list<Context>& contexts = is_captured ? captured_ : recent_;
    if (const auto known = index.find(key); known != index.end()) {
      contexts.splice(contexts.begin(), contexts, known->second);
      return known->second->slot;
    }
    if (!is_captured && recent_.size() >= limits_.contexts) {
      recent_index_.erase(recent_.back().key);
      recent_.pop_back();
    }
    // A graph counts its replays in its slot, so it shares that with no other launch.
    const int number = number_for(is_captured ? key : key.substr(0, site_end), destination);
    const Slot slot{is_captured ? Slot::kCaptured : Slot::kDeferred, number, ++serial_ << kSlotBits | number};
    latest_[number] = {key.substr(0, site_end), destination, slot};
    contexts.push_front({std::move(key), destination, slot});
    index.emplace(contexts.front().key, contexts.begin());
    return slot;
  }

  Report identify(const Fault& fault) {
    for (const std::list<Context>* contexts : {&captured_, &recent_}) {
      const auto is_it = [&](const Context& context) { return context.slot.context == fault.context; };
      const auto found = std::find_if(contexts->begin(), contexts->end(), is_it);
      if (found == contexts->end()) continue;
      Report report = found->report(fault);
      if (contexts == &captured_) report.destination = destination_of_replay(report.destination);
      return report;
    }
    return latest_.at(fault.context % (1 << kSlotBits)).report(fault);
  }

  size_t size() const { return recent_.size(); }
  bool has_graphs() const { return !captured_.empty(); }

 private:
  int number_for(const std::string& owner, const Destination& destination) {
    if (const auto known = numbers_.find(owner); known != numbers_.end()) return known->second;
    const int next = kSharedSlots + static_cast<int>(numbers_.size());
    if (next < limits_.slots) return numbers_[owner] = next;
    return std::min<int>(destination.kind, Destination::kCollect);
  }

  SlotLimits limits_;
  uint64_t serial_ = 0;
  std::list<Context> recent_;    // most recently used first
  std::list<Context> captured_;  // for good: a graph can be replayed at any time
  std::unordered_map<std::string_view, std::list<Context>::iterator> recent_index_, captured_index_;
  std::unordered_map<std::string, int> numbers_;
  std::unordered_map<int, Context> latest_;  // by slot, without operands
};

SlotTable& table = *new SlotTable({});  // never freed: a daemon thread may use it during exit
std::atomic<bool> launches_defer{false}, replays_defer{false};

}  // namespace

Slot assign_slot(const Destination& destination, const std::string& site, const std::string& operands,
                 bool is_captured) {
  std::string key = json::array(int{destination.kind}, destination.collect_depth);
  key.reserve(key.size() + site.size() + operands.size() + 2);
  ((key += '\n') += site) += '\n';
  const size_t site_end = key.size();
  key += operands;
  if (is_captured && destination.kind == Destination::kDefer) replays_defer = true;
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  return table.assign(destination, std::move(key), site_end, is_captured);
}

Report identify(const Fault& fault) {
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  return table.identify(fault);
}

void reset_slots(const SlotLimits& limits) {
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  table = SlotTable(limits);
  launches_defer = replays_defer = false;
}

size_t remembered_contexts() {
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  return table.size();
}

bool has_graphs() {
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  return table.has_graphs();
}

bool may_hold_deferred_faults() { return launches_defer || replays_defer; }
void set_may_hold_deferred_faults(bool may_hold) { launches_defer = may_hold; }

}  // namespace safeops::runtime
