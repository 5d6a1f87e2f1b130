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
};

thread_local Unawaited* unawaited = nullptr;
thread_local bool has_written = false;

template <class Body>
void on_device(int device, const Body& body) {
  accelerator().on_device(device, std::cref(body));
}

int device_to_run_on(int device) {
  const auto simulated = accelerator().device_of_host_memory;
  return simulated ? simulated() : device;
}

std::string describe(const Site& site, std::optional<int64_t> table_size) {
  const Place& noted = site.place;
  const Text place = noted.json && !noted.is_traced ? noted.json : host().locate(noted.json, table_size);
  return json::array(site.op, site.subject, site.is_backward ? "backward" : "forward", json::Encoded{place.view()},
                     site.device);
}

void deliver(const Fault& fault, const Destination& destination, const Site& site, std::string operands) {
  has_written = fault.offence == kOverflow || destination.kind != Destination::kRaise;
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
  if (checks ? is_raised : unawaited && launch.is_in_place) {
    slot = borrowed_slot(stream, launch);
  } else if (checks) {
    slot = assign_slot(destination, describe(launch.site, job.problem.rule.size), launch.operands(), is_captured);
  }
  try {
    gpu.enqueue(job, stream, slot, workspace);
  } catch (...) {
    // An earlier kernel of this call must not leave its fault to the next.
    if (const std::unique_ptr<Unawaited> launches{std::exchange(unawaited, nullptr)}) wait_for(*launches);
    throw;
  }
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
  deliver(*fault, {Destination::kRaise}, site, std::move(operands));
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

std::optional<Fault> probe_now(const Job& job, int device) {
  device = device_to_run_on(device);
  if (device == kHostMemory) return cpu::run(job);
  const Gpu& gpu = *accelerator().gpu;
  std::optional<Fault> fault;
  on_device(device, [&](const Stream& stream) {
    if (gpu.is_capturing(stream)) return;
    const int slot = gpu.borrow_slot(device);
    try {
      gpu.enqueue(job, stream, {Slot::kBorrowed, slot}, nullptr);
    } catch (...) {
      gpu.wait(stream, slot);
      throw;
    }
    fault = gpu.wait(stream, slot);
  });
  return fault;
}

Queued queue_probe(const Job& job, int device, const std::string& operands) {
  const Gpu& gpu = *accelerator().gpu;
  Queued result = Queued::kCapturing;
  on_device(device_to_run_on(device), [&](const Stream& stream) {
    if (gpu.is_capturing(stream)) return;
    // Each probe is a site of its own, so that a mask's fault never hides a NaN's.
    const Slot slot = assign_slot({Destination::kProbe}, operands, operands, false);
    // A shared slot would be taken from a real fault.
    result = slot.number < kSharedSlots ? Queued::kOutOfSlots : Queued::kYes;
    if (result == Queued::kYes) gpu.enqueue(job, stream, slot, nullptr);
  });
  return result;
}

bool is_any_device_flagged() { return !accelerator().gpu->deferring_devices(true).empty(); }

bool drain(bool only_flagged, std::vector<Report>& reports) {
  const Gpu& gpu = *accelerator().gpu;
  bool is_capturing = false;
  for (const int device : gpu.deferring_devices(false)) {
    on_device(device, [&](const Stream& stream) { is_capturing |= gpu.is_capturing(stream); });
  }
  if (is_capturing) return false;
  for (const int device : gpu.deferring_devices(only_flagged)) {
    on_device(device, [&](const Stream& stream) {
      for (const Fault& fault : gpu.drain(stream)) reports.push_back(identify(fault));
    });
  }
  return true;
}

}  // namespace safeops::runtime
