#include "runtime/launch.h"

#include <utility>

#include "cpu/api.h"
#include "runtime/slots.h"

namespace safeops::runtime {
namespace {

// The launches that a thread has yet to wait for. They share one borrowed slot, which keeps the first fault.
struct Unawaited {
  Stream stream;
  int slot;
  std::vector<std::pair<Site, std::string>> launches;  // by context, with their operands
  Destination destination{Destination::kRaise};
};

thread_local Unawaited* unawaited = nullptr;
thread_local bool has_written = false;

template <class Body>
void on_device(int device, const Body& body) {
  accelerator().on_device(device, std::cref(body));
}

std::string describe(const Site& site, std::optional<int64_t> table_size) {
  const Location& noted = site.location;
  const Text location = noted.json && !noted.is_traced ? noted.json : host().locate(noted.json, table_size);
  return json::array(site.op, site.subject, site.is_backward ? "backward" : "forward", json::Encoded{location.view()},
                     site.device);
}

void deliver(const Fault& fault, const Destination& destination, const Site& site, std::string operands) {
  has_written = fault.kind == kOverflow || destination.kind != Destination::kRaise;
  host().deliver({fault, destination, describe(site, std::nullopt), std::move(operands)});
}

std::optional<Fault> wait_for(const Unawaited& launches) {
  std::optional<Fault> fault;
  on_device(launches.stream.device,
            [&](const Stream&) { fault = accelerator().gpu->wait(launches.stream, launches.slot); });
  return fault;
}

Slot borrowed_slot(const Stream& stream, const Launch& launch) {
  if (!unawaited) unawaited = new Unawaited{stream, accelerator().gpu->borrow_slot(stream.device), {}};
  unawaited->launches.emplace_back(launch.site, launch.operands());
  return {Slot::kBorrowed, unawaited->slot, unawaited->launches.size() - 1, launch.is_in_place};
}

// For a scope that found no slot free. Its fault is read at once, and goes where it would have gone later.
Slot slot_for_one_launch(const Stream& stream, const Launch& launch, const Destination& destination) {
  raise_if_faulted();
  Slot slot = borrowed_slot(stream, launch);
  slot.is_conditional = false;
  unawaited->destination = destination;
  return slot;
}

struct ScopesLaunch {
  uint64_t scope = 0;  // that has lent it a slot

  ~ScopesLaunch() {
    if (scope != 0) end_launch(scope);
  }
};

void launch_on_gpu(Job& job, const Launch& launch, Destination destination, const Stream& stream) {
  const Gpu& gpu = *accelerator().gpu;
  if (unawaited && (unawaited->stream.device != stream.device || unawaited->stream.handle != stream.handle)) {
    raise_if_faulted();
  }
  const bool checks = job.problem.checks_anything(), is_captured = checks && gpu.is_capturing(stream);
  if (is_captured) destination = destination_for(launch.on_fault, Finder::kGraph);
  const bool is_raised = destination.kind == Destination::kRaise;
  job.scans_first &= is_raised;
  const size_t bytes = gpu.workspace_bytes(job);
  char* const workspace = bytes > 0 ? launch.workspace(bytes) : nullptr;

  Slot slot;
  bool waits_now = false;
  ScopesLaunch of_scope;
  if (checks ? is_raised : unawaited && launch.is_in_place) {
    slot = borrowed_slot(stream, launch);
  } else if (checks) {
    const std::optional<Slot> own =
        assign_slot(destination, describe(launch.site, job.problem.rule.size), launch.operands(), is_captured);
    waits_now = !own;
    if (own) of_scope.scope = destination.scope;
    slot = own ? *own : slot_for_one_launch(stream, launch, destination);
  }
  slot.sequence_number = next_sequence_number();  // a call site's slot serves many launches
  try {
    gpu.enqueue(job, stream, slot, workspace);
  } catch (...) {
    // An earlier kernel of this call must not leave its fault to the next.
    if (const std::unique_ptr<Unawaited> launches{std::exchange(unawaited, nullptr)}) wait_for(*launches);
    throw;
  }
  if (waits_now) return raise_if_faulted();
  // After the launch, so that a wait on another thread cannot clear it early.
  if (destination.kind == Destination::kDefer) set_may_hold_deferred_faults(true);
}

}  // namespace

void launch(Job& job, const Launch& launch) {
  has_written = false;
  if (is_any_device_flagged()) host().collect_flagged();
  if (job.is_empty()) return;
  const Destination destination =
      job.problem.checks_anything() ? destination_for(launch.on_fault) : Destination{Destination::kRaise};
  if (const int device = device_to_run_on(launch.site.device); device != kHostMemory) {
    return on_device(device, [&](const Stream& stream) { launch_on_gpu(job, launch, destination, stream); });
  }
  job.scans_first &= destination.kind == Destination::kRaise;
  if (const std::optional<Fault> fault = cpu::run(job)) deliver(*fault, destination, launch.site, launch.operands());
}

void raise_if_faulted() {
  if (!unawaited) return;
  const std::unique_ptr<Unawaited> launches{std::exchange(unawaited, nullptr)};
  std::optional<Fault> fault = wait_for(*launches);
  if (!fault) return;
  fault->repeats = 0;  // the later launches of this same call
  auto& [site, operands] = launches->launches.at(fault->context);
  deliver(*fault, launches->destination, site, std::move(operands));
}

bool is_capturing(int device) {
  bool answer = false;
  if (device = device_to_run_on(device); device != kHostMemory) {
    on_device(device, [&](const Stream& stream) { answer = accelerator().gpu->is_capturing(stream); });
  }
  return answer;
}

int architecture(int device) {
  int answer = 0;
  if (device = device_to_run_on(device); device != kHostMemory) {
    on_device(device, [&](const Stream&) { answer = accelerator().gpu->architecture(device); });
  }
  return answer;
}

bool threw_after_writing() { return has_written; }

bool offends(const Job& job) { return cpu::run(job).has_value(); }

int device_to_run_on(int device) {
  const auto simulated = accelerator().device_of_host_memory;
  return simulated ? simulated() : device;
}

uint64_t sequence_number() { return next_sequence_number(); }

Census take_census(const CensusJob& job) { return cpu::take_census(job); }

bool queue_census(const CensusJob& job, int device, int slot) {
  const Gpu& gpu = *accelerator().gpu;
  bool is_queued = false;
  on_device(device, [&](const Stream& stream) {
    is_queued = !gpu.is_capturing(stream);
    if (is_queued) gpu.queue_census(job, stream, slot);
  });
  return is_queued;
}

std::vector<Census> read_censuses(int device, int count) {
  std::vector<Census> censuses;
  on_device(device, [&](const Stream& stream) { censuses = accelerator().gpu->read_censuses(stream, count); });
  return censuses;
}

bool is_any_device_flagged() { return !accelerator().gpu->deferring_devices(true).empty(); }

bool drain(bool only_flagged, std::vector<Report>& reports) {
  const Gpu& gpu = *accelerator().gpu;
  const uint64_t number = begin_drain();
  bool is_capturing = false;
  for (const int device : gpu.deferring_devices(false)) {
    on_device(device, [&](const Stream& stream) { is_capturing |= gpu.is_capturing(stream); });
  }
  if (is_capturing) return false;
  const ScopePtr reader = owned_scope();
  for (const int device : gpu.deferring_devices(only_flagged)) {
    on_device(device, [&](const Stream& stream) {
      for (const Fault& fault : gpu.drain(stream)) reports.push_back(identify(fault, device, reader.get()));
    });
  }
  if (!only_flagged) end_drain(number);
  return true;
}

}  // namespace safeops::runtime
