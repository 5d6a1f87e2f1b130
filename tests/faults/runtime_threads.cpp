// Drives csrc/runtime from many threads, for ThreadSanitizer. test_races.py builds and runs it.
//
// The stub GPU uses relaxed atomics alone, so that it orders nothing which the runtime has left unordered.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <map>
#include <thread>
#include <utility>

#include "cpu/api.h"
#include "runtime/fork_safe_mutex.h"
#include "runtime/launch.h"
#include "runtime/slots.h"

namespace driver {

using namespace safeops;
using namespace safeops::runtime;

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr int kThreads = 8, kRounds = 1500, kCountBits = 20;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::_Exit(1);
}

bool is_bad(const Job& job) { return job.problem.rule.size == 0; }
Fault fault_of(uint64_t context, uint64_t repeats) { return {kBadIndex, {}, 0, context, repeats}; }

thread_local std::function<void()> before_enqueue;
thread_local std::optional<Fault> borrowed;

class StubGpu final : public Gpu {
  void open(int) const override {}
  int architecture(int) const override { return 9; }
  bool is_capturing(const Stream&) const override { return false; }
  size_t workspace_bytes(const Job&) const override { return 0; }
  int borrow_slot(int) const override { return 0; }
  std::optional<Fault> wait(const Stream&, int) const override { return std::exchange(borrowed, std::nullopt); }
  void queue_census(const CensusJob&, const Stream&, int) const override {}
  std::vector<Census> read_censuses(const Stream&, int) const override { return {}; }

  void enqueue(const Job& job, const Stream&, const Slot& slot, char*) const override {
    if (before_enqueue) before_enqueue();
    if (!is_bad(job)) return;
    if (slot.kind == Slot::kBorrowed) return void(borrowed = fault_of(slot.context, 0));
    std::atomic<uint64_t>& record = records_[slot.number];
    uint64_t old = record.load(kRelaxed);
    while (!record.compare_exchange_weak(old, (old ? old : slot.context << kCountBits) + 1, kRelaxed)) continue;
    is_flagged_.store(true, kRelaxed);
  }

  std::vector<int> deferring_devices(bool only_flagged) const override {
    return only_flagged && !is_flagged_.load(kRelaxed) ? std::vector<int>{} : std::vector<int>{0};
  }

  std::vector<Fault> drain(const Stream&) const override {
    is_flagged_.store(false, kRelaxed);
    std::vector<Fault> faults;
    for (std::atomic<uint64_t>& each : records_) {
      const uint64_t record = each.exchange(0, kRelaxed);
      if (record) faults.push_back(fault_of(record >> kCountBits, record % (1 << kCountBits) - 1));
    }
    return faults;
  }

 public:
  static constexpr int kSlots = 48;  // few, so that they run out and change hands

 private:
  mutable std::atomic<uint64_t> records_[kSlots] = {};
  mutable std::atomic<bool> is_flagged_{false};
};

// Faults by the scope that they were reported to.
using Counts = std::map<uint64_t, uint64_t>;
thread_local Counts reported;
thread_local uint64_t made = 0;
thread_local ScopePtr current;
std::mutex draining;  // Python, too, lets one thread drain at a time

class StubHost final : public Host {
 public:
  Deferral prepare_to_defer() override { return Deferral::kAllowed; }
  Text locate(const Text&, std::optional<int64_t>) override { return {}; }
  ScopePtr current_scope() override { return innermost_open(current); }

  void deliver(const Report& report) override {
    if (const uint64_t scope = report.destination.scope) {
      expect(report.site.find("\"of " + std::to_string(scope) + '"') != std::string::npos, "a scope has its own sites");
    }
    reported[report.destination.scope] += 1 + report.fault.repeats;
  }

  void collect_flagged() override {
    if (const std::unique_lock lock{draining, std::try_to_lock}) read(true);
  }

  void settle() {
    const std::lock_guard lock(draining);
    read(false);
  }

 private:
  void read(bool only_flagged) {
    std::vector<Report> reports;
    drain(only_flagged, reports);
    for (const Report& report : reports) deliver(report);
  }
} stub_host;

void call(uint64_t scope, int site, bool is_faulty, int device = 0) {
  Job job{};
  job.problem.units = 1;
  job.problem.reports_indices = true;
  job.problem.rule.size = is_faulty ? 0 : 1;
  const Site where{Text("op " + std::to_string(site)), Text("of " + std::to_string(scope)), false, {}, device};
  made += is_faulty;
  with_one_wait([&] { launch(job, {where, *options_in_force().on_fault, false, [] { return "[]"; }, nullptr}); });
}

std::shared_ptr<Scope> enter(bool collects) {
  static std::atomic<uint64_t> last{0};
  const uint64_t id = last.fetch_add(1, kRelaxed) + 1;
  const std::shared_ptr<Scope> scope(new Scope{open_scopes_from(current),
                                               id,
                                               current ? current->owner : id,
                                               current ? current->task : id,
                                               {OnFault::kDefer, std::nullopt},
                                               false,
                                               false,
                                               collects});
  open(*scope);
  current = scope;
  return scope;
}

void leave(Scope& scope) {
  stub_host.settle();
  close(scope);
  release_slots(scope.id);
  current = innermost_open(current);
}

// Eight threads enter and leave, while others launch with no scope, run the backward of those scopes, and drain.
void crowd() {
  ScopePtr forwards[kThreads];
  std::atomic<int> entering{kThreads};
  std::mutex totalling;
  Counts total;
  uint64_t total_made = 0;
  std::vector<uint64_t> scopes_with_a_fault;
  std::vector<std::thread> threads;
  const auto start = [&](auto work) {
    threads.emplace_back([&, work] {
      work();
      const std::lock_guard lock(totalling);
      total_made += made;
      for (const auto& [scope, count] : reported) total[scope] += count;
    });
  };
  const auto meanwhile = [&](auto step) {
    start([&, step] {
      for (int turn = 0; entering.load(kRelaxed) > 0; ++turn) step(turn), std::this_thread::yield();
    });
  };
  for (int thread = 0; thread < kThreads; ++thread) {
    start([&, thread] {
      for (int round = 0; round < kRounds; ++round) {
        enter_block(thread, {OnFault(round % 3), FiniteMode(round % 4)});
        set_collect_depth(round % 2);
        const auto outer = enter(round % 2);
        std::atomic_store(&forwards[thread], ScopePtr(outer));
        call(outer->id, round % 5, true);
        const auto inner = enter(false);
        expect(options_in_force().on_fault == OnFault::kDefer, "a scope outranks the process");
        call(inner->id, 0, round % 2, round % 3 ? 0 : kHostMemory);
        leave(*inner);
        leave(*outer);
        leave_block(thread);
        if (round % 16 != 0) continue;
        const std::lock_guard lock(totalling);
        scopes_with_a_fault.push_back(outer->id);
      }
      entering.fetch_sub(1, kRelaxed);
    });
  }
  for (int copy = 0; copy < 2; ++copy) {
    meanwhile([](int turn) { call(0, turn % 100, turn % 3 == 0); });
    meanwhile([&](int turn) {
      const ScopePtr forward = std::atomic_load(&forwards[turn % kThreads]);
      if (!forward) return;
      const InScopeOfForward in_scope(forward);
      before_enqueue = std::this_thread::yield;
      call(forward->id, 9, true);
    });
  }
  meanwhile([](int turn) { stub_host.settle(), configure({OnFault(turn % 3), std::nullopt}); });
  for (std::thread& thread : threads) thread.join();

  stub_host.settle();
  uint64_t total_reported = 0;
  for (const Counts& counts : {total, reported}) {
    for (const auto& [scope, count] : counts) total_reported += count;
  }
  expect(total_reported == total_made && total_made > kThreads * kRounds, "each fault is reported once");
  for (const uint64_t scope : scopes_with_a_fault) expect(total[scope] > 0, "a scope gets its fault");
  expect(!is_any_scope_owned() && remembered_scopes() == 0, "nothing of a scope is left");
}

// A request ends while its worker is inside a launch, and the next request is clean.
void late_launch() {
  const auto first = enter(false);
  std::shared_ptr<Scope> second;
  before_enqueue = [&] {
    std::thread([&] {
      leave(*first);
      second = enter(false);
      call(second->id, 1, false);
    }).join();
  };
  call(first->id, 0, true);
  leave(*second);
  expect(reported == Counts{{first->id, 1}}, "a fault goes to the scope that made it");
  expect(remembered_scopes() == 0 && remembered_contexts() == 0, "the slots come back");
}

// Watch's tape takes a second mutex while it holds its own. No order in which a fork might take them is safe.
template <class Outer, class Inner>
void nest() {
  const std::lock_guard outer(fork_safe_mutex<Outer>());
  std::this_thread::yield();
  const std::lock_guard inner(fork_safe_mutex<Inner>());
}

void forks() {
  std::atomic<bool> is_done{false};
  const auto use_every_mutex = [] {
    nest<int, char>(), nest<int, long>(), nest<long, char>();
    const auto scope = enter(false);
    enter_block(1, {}), leave_block(1), close(*scope), release_slots(scope->id);
    current = nullptr;
  };
  std::thread other([&] {
    while (!is_done) use_every_mutex(), usleep(50);
  });
  for (int round = 0; round < 100; ++round) {
    if (fork() == 0) alarm(60), use_every_mutex(), std::_Exit(0);
    int status = 1;
    ::wait(&status);
    expect(status == 0, "a child finds every mutex free");
  }
  is_done = true;
  other.join();
}

// Shows that the sanitizer is at work.
void planted_race() {
  std::thread other([] { use_host(stub_host); });
  use_host(stub_host);
  other.join();
}

}  // namespace driver

namespace safeops {

const Gpu& cuda::gpu() {
  static const driver::StubGpu stub;
  return stub;
}

std::optional<Fault> cpu::run(const Job& job) {
  return driver::is_bad(job) ? std::optional(driver::fault_of(0, 0)) : std::nullopt;
}
Census cpu::take_census(const CensusJob&) { return {}; }
void cpu::use_thread_pool(const ThreadPool&) {}
void cpu::use_host_allocator(const HostAllocator&) {}
void cpu::advise_huge_pages(uintptr_t, size_t) {}

}  // namespace safeops

int main(int count, char** arguments) {
  using namespace driver;
  const std::map<std::string, void (*)()> cases{
      {"crowd", crowd}, {"late_launch", late_launch}, {"forks", forks}, {"planted_race", planted_race}};
  expect(count == 2 && cases.count(arguments[1]) > 0, "the argument names a case");
  alarm(240);  // a deadlock
  const auto on_device = [](int device, const std::function<void(const Stream&)>& body) { body({device, nullptr}); };
  const Accelerator stub{&cuda::gpu(), on_device, nullptr};
  exchange_accelerator(&stub);
  use_host(stub_host);
  reset_slots({StubGpu::kSlots, 64});
  cases.at(arguments[1])();
}
