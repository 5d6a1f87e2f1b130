#include "runtime/slots.h"

#include <algorithm>
#include <deque>
#include <list>
#include <unordered_map>
#include <unordered_set>

#include "runtime/fork_safe_mutex.h"

namespace safeops::runtime {
namespace {

// A context ends in whether it was captured and in its slot's number, which say something once it is forgotten.
constexpr int kSlotBits = 16;
constexpr uint64_t kIsCaptured = 1 << kSlotBits;

struct Context {
  std::string key;  // the destination, the site and the operands, each ended by a line break
  Destination destination;
  Slot slot;

  Report report(const Fault& fault) const {
    const size_t site = key.find('\n') + 1, operands = key.find('\n', site) + 1;
    return {fault, destination, key.substr(site, operands - site), key.substr(operands)};
  }
};

// As `describe` in launch.cpp writes a site.
std::string unknown_site(int device) {
  return json::array("a checked op", Text(), "forward", json::Encoded{"[null,null,null,false]"}, device);
}

class SlotTable {
 public:
  explicit SlotTable(const SlotLimits& limits) : limits_(limits) {}

  std::optional<Slot> assign(const Destination& destination, std::string key, size_t site_end, bool is_captured) {
    if (destination.scope == 0) return slot_for(destination, std::move(key), site_end, is_captured);
    const auto loan = loans_.find(destination.scope);
    if (loan == loans_.end() || released_.count(destination.scope) > 0) return std::nullopt;
    const std::optional<Slot> slot = slot_for(destination, std::move(key), site_end, is_captured);
    loan->second.launching += slot.has_value();
    return slot;
  }

  void lend(uint64_t scope) { loans_.try_emplace(scope); }

  void release(uint64_t scope) {
    if (loans_.count(scope) > 0 && !take_back(scope)) released_.insert(scope);
  }

  void end_launch(uint64_t scope) {
    const auto loan = loans_.find(scope);
    if (loan == loans_.end()) return;
    --loan->second.launching;
    loan->second.drain_needed = drains_begun_ + 1;
  }

  uint64_t begin_drain() { return ++drains_begun_; }

  void end_drain(uint64_t drain) {
    last_drain_ = std::max(last_drain_, drain);
    for (auto scope = released_.begin(); scope != released_.end();) {
      scope = take_back(*scope) ? released_.erase(scope) : std::next(scope);
    }
  }

  Report identify(const Fault& fault, int device, const Scope* reader) const {
    const bool is_captured = fault.context & kIsCaptured;
    const std::list<Context>& contexts = is_captured ? captured_ : recent_;
    const auto is_it = [&](const Context& context) { return context.slot.context == fault.context; };
    const auto found = std::find_if(contexts.begin(), contexts.end(), is_it);
    Report report = found != contexts.end() ? found->report(fault) : report_of_forgotten(fault, device);
    if (is_captured) report.destination = destination_of_replay(report.destination, reader);
    return report;
  }

  size_t size() const { return recent_.size() + captured_.size(); }
  size_t scopes() const { return loans_.size(); }
  bool has_graphs() const { return !captured_.empty(); }

 private:
  // What a scope holds until it closes.
  struct Loan {
    std::unordered_map<std::string, int> numbers;
    std::unordered_set<std::string_view> contexts;
    int launching = 0;          // threads that have one of its slots, and have yet to enqueue
    uint64_t drain_needed = 0;  // the first that covers its launches
  };

  Report report_of_forgotten(const Fault& fault, int device) const {
    const int number = fault.context % kIsCaptured;
    Report report = latest_.at(number).report(fault);
    // The latest site of a shared slot may be innocent.
    if (number < kSharedSlots) report.site = unknown_site(device);
    return report;
  }

  std::optional<Slot> slot_for(const Destination& destination, std::string key, size_t site_end, bool is_captured) {
    auto& index = is_captured ? captured_index_ : recent_index_;
    std::list<Context>& contexts = is_captured ? captured_ : recent_;
    if (const auto known = index.find(key); known != index.end()) {
      contexts.splice(contexts.begin(), contexts, known->second);
      return known->second->slot;
    }
    // A graph counts its replays in its slot, so it shares that with no other launch.
    const int number = number_for(is_captured ? key : key.substr(0, site_end), destination);
    if (number < kSharedSlots && destination.scope != 0) return std::nullopt;
    if (contexts.size() >= limits_.contexts) forget(std::prev(contexts.end()));
    const uint64_t context = (++serial_ * 2 + is_captured) << kSlotBits | number;
    const Slot slot{is_captured ? Slot::kCaptured : Slot::kDeferred, number, context};
    latest_[number] = {is_captured && number >= kSharedSlots ? key : key.substr(0, site_end), destination, slot};
    contexts.push_front({std::move(key), destination, slot});
    index.emplace(contexts.front().key, contexts.begin());
    if (destination.scope != 0) loans_.at(destination.scope).contexts.insert(contexts.front().key);
    return slot;
  }

  // False while one of its slots may yet hold a fault.
  bool take_back(uint64_t scope) {
    const Loan& loan = loans_.at(scope);
    if (loan.launching > 0 || loan.drain_needed > last_drain_) return false;
    while (!loan.contexts.empty()) forget(recent_index_.at(*loan.contexts.begin()));
    for (const auto& [owner, number] : loan.numbers) returned_.push_back(number);
    loans_.erase(scope);
    return true;
  }

  int number_for(const std::string& owner, const Destination& destination) {
    const bool is_lent = destination.scope != 0;
    auto& numbers = is_lent ? loans_.at(destination.scope).numbers : numbers_;
    if (const auto known = numbers.find(owner); known != numbers.end()) return known->second;
    if (is_lent && !returned_.empty()) {
      const int number = numbers[owner] = returned_.front();
      return returned_.pop_front(), number;
    }
    // A burst of requests leaves half of the pool to the rest of the program.
    const int next = kSharedSlots + static_cast<int>(numbers_.size()) + lent_;
    if (next < limits_.slots && !(is_lent && lent_ >= limits_.slots / 2))
      return lent_ += is_lent, numbers[owner] = next;
    return std::min<int>(destination.kind, Destination::kCollect);
  }

  void forget(std::list<Context>::iterator context) {
    if (const uint64_t scope = context->destination.scope) loans_.at(scope).contexts.erase(context->key);
    const bool is_captured = context->slot.kind == Slot::kCaptured;
    (is_captured ? captured_index_ : recent_index_).erase(context->key);
    (is_captured ? captured_ : recent_).erase(context);
  }

  SlotLimits limits_;
  uint64_t serial_ = 0;
  std::list<Context> recent_;    // most recently used first
  std::list<Context> captured_;  // the same, but apart: a graph can be replayed at any time
  std::unordered_map<std::string_view, std::list<Context>::iterator> recent_index_, captured_index_;
  std::unordered_map<std::string, int> numbers_;
  std::unordered_map<int, Context> latest_;   // by slot, with operands only if no other launch has that slot
  std::unordered_map<uint64_t, Loan> loans_;  // by scope
  std::unordered_set<uint64_t> released_;     // scopes whose loans wait for a drain
  uint64_t drains_begun_ = 0, last_drain_ = 0;
  std::deque<int> returned_;
  int lent_ = 0;  // slots that scopes hold or have returned
};

SlotTable& table = *new SlotTable({});  // never freed: a daemon thread may use it during exit
std::atomic<bool> launches_defer{false}, replays_defer{false};

}  // namespace

std::optional<Slot> assign_slot(const Destination& destination, const std::string& site, const std::string& operands,
                                bool is_captured) {
  std::string key =
      json::array(int{destination.kind}, destination.collect_depth, static_cast<int64_t>(destination.scope));
  key.reserve(key.size() + site.size() + operands.size() + 2);
  ((key += '\n') += site) += '\n';
  const size_t site_end = key.size();
  key += operands;
  if (is_captured && destination.kind == Destination::kDefer) replays_defer = true;
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  return table.assign(destination, std::move(key), site_end, is_captured);
}

Report identify(const Fault& fault, int device, const Scope* reader) {
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  return table.identify(fault, device, reader);
}

void lend_slots(uint64_t scope) {
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  table.lend(scope);
}

void release_slots(uint64_t scope) {
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  table.release(scope);
}

void end_launch(uint64_t scope) {
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  table.end_launch(scope);
}

uint64_t begin_drain() {
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  return table.begin_drain();
}

void end_drain(uint64_t drain) {
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  table.end_drain(drain);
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

size_t remembered_scopes() {
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  return table.scopes();
}

bool has_graphs() {
  const std::lock_guard lock(fork_safe_mutex<SlotTable>());
  return table.has_graphs();
}

bool may_hold_deferred_faults() { return launches_defer || replays_defer; }
void set_may_hold_deferred_faults(bool may_hold) { launches_defer = may_hold; }

}  // namespace safeops::runtime
