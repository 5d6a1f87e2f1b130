#include "torch/watch/tape.h"

#include <c10/util/ScopeExit.h>

#include <map>

#include "runtime/fork_safe_mutex.h"
#include "torch/kernels.h"
#include "torch/tracking.h"

namespace safeops::watch {
namespace {

namespace kernels = ops::kernels;

constexpr size_t kMostWrites = 8;
constexpr size_t kFewestToSweep = 512;
// On the host, a second census of this many elements costs less than remembering that they were finite.
constexpr int64_t kMostToForget = 8192;

struct Write {
  Region region;
  ValuePtr value;
};

struct Memory {
  WeakStorage storage{c10::intrusive_ptr<c10::StorageImpl>()};
  c10::SmallVector<Write, 1> writes;  // oldest first
};

// What one wait will resolve.
struct Reading {
  std::vector<ValuePtr> values;
  std::map<int, int> counts;  // of slots, by device
};

bool is_resolved(const ValuePtr& value) { return value->is_resolved; }

bool has_no_wait(const Tensor& floats) { return floats.is_cpu() && !runtime::is_simulating(); }

bool is_small_and_on_host(const Tensor& floats) { return has_no_wait(floats) && floats.numel() <= kMostToForget; }

class Tape {
 public:
  void write(const Tensor& floats, const Region& region, ValuePtr value) {
    if (!value && is_small_and_on_host(floats) && !memories_.contains(region.storage)) return;
    if (memories_.size() >= sweep_at_) sweep();
    Memory& memory = memories_[region.storage];
    if (memory.writes.empty()) memory.storage = floats.storage().getWeakStorageImpl();
    auto& writes = memory.writes;
    const auto is_gone = [&](const Write& old) { return region.covers(old.region); };
    writes.erase(std::remove_if(writes.begin(), writes.end(), is_gone), writes.end());
    if (writes.size() == kMostWrites) merge_oldest(floats, writes);
    writes.push_back({region, std::move(value)});
  }

  // Appends the Values that may show in `region`, newest first. Returns whether all of it is accounted for.
  bool read(const Region& region, c10::SmallVectorImpl<ValuePtr>& values) const {
    const auto found = memories_.find(region.storage);
    if (found == memories_.end()) return false;
    for (auto write = found->second.writes.rbegin(); write != found->second.writes.rend(); ++write) {
      if (!write->region.overlaps(region)) continue;
      const bool is_clean = !write->value || write->value->is_clean();
      if (!is_clean || !write->region.covers(region)) values.push_back(is_clean ? nullptr : write->value);
      if (write->region.covers(region)) return true;
    }
    return false;
  }

  void forget(const Region& region) { memories_.erase(region.storage); }

  bool is_full(const CensusJob* job, int device) {
    return std::ssize(unresolved_) >= slots || (job && in_flight_[device] >= slots);
  }

  // With a job, its census has yet to be taken. False during the capture of a graph, whose replays we do not see.
  bool add(const ValuePtr& value, const CensusJob* job, int device) {
    if (job) {
      if (!runtime::queue_census(*job, device, in_flight_[device])) return false;
      value->device = device;
      value->slot = in_flight_[device]++;
    }
    push(value);
    return true;
  }

  // Nothing during the capture of a graph.
  std::optional<Reading> begin_reading() {
    for (const auto& [device, count] : in_flight_) {
      if (count > 0 && runtime::is_capturing(device)) return std::nullopt;
    }
    return Reading{std::exchange(unresolved_, {}), in_flight_};
  }

  // Censuses that were queued meanwhile took later slots. Then the earlier ones are read again, empty, with those.
  void free_slots(const Reading& reading) {
    for (const auto& [device, count] : reading.counts) {
      if (in_flight_[device] == count) in_flight_[device] = 0;
    }
  }

  void clear(bool is_forked) {
    memories_ = {};
    last_tested.clear();
    if (is_forked) {
      in_flight_.clear();       // or else the next wait zeroes those slots
      reader = new std::mutex;  // a thread that the child lacks may hold the old one
    }
    for (const ValuePtr& value : std::exchange(unresolved_, {})) value->inputs.clear(), value->operands.clear();
  }

  // Held across a wait for the devices, which the tape's own mutex never is: other threads' ops and forks need that.
  std::mutex* reader = new std::mutex;
  int slots = kCensusSlots;
  std::unordered_map<uint64_t, ValuePtr> last_tested;  // by owner

 private:
  void push(const ValuePtr& value) {
    auto& inputs = value->inputs;
    inputs.erase(std::remove(inputs.begin(), inputs.end(), nullptr), inputs.end());
    const bool is_ready = value->slot < 0 && std::all_of(inputs.begin(), inputs.end(), is_resolved);
    is_ready ? value->resolve() : unresolved_.push_back(value);
  }

  // A buffer that is filled a slice at a time would otherwise keep a Value for each.
  void merge_oldest(const Tensor& floats, c10::SmallVectorImpl<Write>& writes) {
    const Write older = std::move(writes[0]);
    writes.erase(writes.begin());
    Write& newer = writes[0];
    Region& region = newer.region;
    region.is_dense =
        older.region.covers(region) || (region.is_dense && older.region.is_dense && older.region.end == region.begin);
    region.begin = std::min(region.begin, older.region.begin);
    region.end = std::max(region.end, older.region.end);
    if (!older.value && !newer.value) return;
    const auto merged = std::make_shared<Value>(Value::kUnread, floats);
    merged->inputs = {newer.value, older.value};
    for (const ValuePtr& input : merged->inputs) {
      if (input && input->kind == Value::kUnread && !merged->call) merged->call = input->call;
    }
    push(merged);
    newer.value = merged;
  }

  void sweep() {
    for (auto each = memories_.begin(); each != memories_.end();) {
      each = each->second.storage.expired() ? memories_.erase(each) : std::next(each);
    }
    sweep_at_ = std::max(kFewestToSweep, 2 * memories_.size());
  }

  std::unordered_map<const c10::StorageImpl*, Memory> memories_;
  size_t sweep_at_ = kFewestToSweep;
  std::vector<ValuePtr> unresolved_;  // each after its inputs
  std::map<int, int> in_flight_;      // by device
};

Tape& the_tape = *new Tape;  // never freed: a daemon thread may be inside an op during exit

template <class Body>
auto with_tape(const Body& body) {
  const std::lock_guard lock(runtime::fork_safe_mutex<Tape>());
  return body(the_tape);
}

// Waits first if there is no room. `then` runs under the same lock.
bool add_to_tape(const ValuePtr& value, const CensusJob* job, int device, c10::function_ref<void(Tape&)> then) {
  do {
    const std::lock_guard lock(runtime::fork_safe_mutex<Tape>());
    if (the_tape.is_full(job, device)) continue;
    if (!the_tape.add(value, job, device)) return false;
    then(the_tape);
    return true;
  } while (settle());
  return false;
}

bool plan_for(const Tensor& floats, c10::ArrayRef<Tensor> sampled, CensusJob& job) {
  CensusOperand operands[kMostOperands];
  for (size_t i = 0; i < sampled.size(); ++i)
    operands[i] = {kernels::view_of(sampled[i]), kernels::dtype_of(sampled[i])};
  return plan_census(kernels::view_of(floats), kernels::dtype_of(floats), operands, sampled.size(), job);
}

// Null if the host sees that it is finite, or if it cannot be read.
ValuePtr with_census(Value::Kind kind, const Tensor& floats, c10::ArrayRef<Tensor> sampled, Describe describe) {
  CensusJob job;
  if (!plan_for(floats, sampled, job)) return nullptr;
  const bool is_on_host = has_no_wait(floats);
  const Census census = is_on_host ? runtime::take_census(job) : Census{};
  if (is_on_host && census.is_clean()) return nullptr;
  const auto value = std::make_shared<Value>(kind, floats);
  value->census = census;
  describe(*value);
  const int device = runtime::device_to_run_on(kernels::device_number(floats));
  return add_to_tape(value, is_on_host ? nullptr : &job, device, [](Tape&) {}) ? value : nullptr;
}

bool is_of(const Value& value, const Tensor& floats, const Region& region, Look how) {
  const Description& own = value.tensor;
  const bool is_same_memory =
      own.region.covers(region) && region.covers(own.region) && own.dtype == floats.scalar_type();
  const bool is_same_view = own.is_contiguous && floats.is_contiguous() && floats.sizes() == own.shape;
  return value.kind != Value::kUnread && is_same_memory && (is_same_view || !how.needs_positions);
}

}  // namespace

Tensor floats_of(const Tensor& tensor) {
  using Key = c10::DispatchKey;
  if (!tensor.defined() || float_format(kernels::dtype_of(tensor)).bits == 0) return {};
  const c10::DispatchKeySet keys = tensor.key_set() - c10::DispatchKeySet({Key::Conjugate, Key::Negative});
  if (ops::has_plain_keys(keys)) {
    // FSDP frees a parameter's storage between uses.
    const bool has_memory = tensor.numel() > 0 && Region(tensor).end <= static_cast<int64_t>(tensor.storage().nbytes());
    return has_memory ? tensor : Tensor();
  }
  const bool has_values = tensor.is_nested() || (tensor.layout() != at::kStrided && !tensor.is_mkldnn());
  if (!has_values || keys.has_any(c10::python_ks) || keys.has_any(c10::functorch_transforms_ks)) return {};
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  return floats_of(tensor.is_sparse() ? tensor._values() : tensor.values());
}

ValuePtr record(const Tensor& floats, c10::ArrayRef<Tensor> sampled, Describe describe) {
  ValuePtr value = with_census(Value::kResult, floats, sampled, describe);
  with_tape([&](Tape& tape) { tape.write(floats, Region(floats), value); });
  return value;
}

void record_unread(const Tensor& floats, Describe describe) {
  const auto value = std::make_shared<Value>(Value::kUnread, floats);
  describe(*value);
  const auto write = [&](Tape& tape) { tape.write(floats, value->tensor.region, value); };
  if (!add_to_tape(value, nullptr, 0, write)) forget(floats);
}

bool is_on_tape(const Tensor& floats) {
  c10::SmallVector<ValuePtr, 3> writers;
  return with_tape([&](Tape& tape) { return tape.read(Region(floats), writers); });
}

c10::SmallVector<ValuePtr, 3> writers_of(const Tensor& floats) {
  c10::SmallVector<ValuePtr, 3> writers;
  with_tape([&](Tape& tape) { tape.read(Region(floats), writers); });
  // What it wrote over may have been fresh memory, and that is no cause.
  const auto is_unwritten = [](const ValuePtr& each) {
    return each && each->call && each->call->kind == WatchedCall::kUnwritten;
  };
  writers.erase(std::remove_if(writers.begin(), writers.end(), is_unwritten), writers.end());
  return writers;
}

ValuePtr exchange_last_tested(uint64_t owner, ValuePtr value) {
  return with_tape([&](Tape& tape) {
    const auto before = tape.last_tested.extract(owner);
    if (value) tape.last_tested.emplace(owner, std::move(value));
    return before ? before.mapped() : nullptr;
  });
}

void forget(const Tensor& floats) {
  with_tape([&](Tape& tape) { tape.forget(Region(floats)); });
}

bool is_quickly_seen_to_be_finite(const Tensor& floats) {
  CensusJob job;
  return is_small_and_on_host(floats) && plan_for(floats, {}, job) && runtime::take_census(job).is_clean();
}

ValuePtr look(const Tensor& floats, Look how, c10::function_ref<WatchedCallPtr()> reader) {
  const Region region(floats);
  c10::SmallVector<ValuePtr, 3> writers;
  const bool is_known = with_tape([&](Tape& tape) { return tape.read(region, writers); });
  if (is_known && !(how.distrusts_host && floats.is_cpu())) {
    if (std::all_of(writers.begin(), writers.end(), std::logical_not())) return nullptr;
    if (writers.size() == 1 && is_of(*writers[0], floats, region, how)) return writers[0];
  }
  const ValuePtr value = with_census(Value::kLook, floats, {}, [&](Value& looked) {
    looked.inputs = writers;
    looked.call = reader();
  });
  if (!value || !(region.is_dense || writers.empty())) return value;
  // So that the next look finds the same Birth, and on a GPU needs no census. Another replica may have come first.
  return with_tape([&](Tape& tape) {
    c10::SmallVector<ValuePtr, 3> latest;
    const bool is_taken = tape.read(region, latest) && latest != writers && latest.size() == 1 && latest[0];
    if (is_taken && latest[0]->kind == Value::kLook && is_of(*latest[0], floats, region, how)) return latest[0];
    tape.write(floats, region, value);
    return value;
  });
}

bool settle() {
  const std::lock_guard one_at_a_time(*the_tape.reader);
  const std::optional<Reading> reading = with_tape(std::mem_fn(&Tape::begin_reading));
  if (!reading) return false;
  std::map<int, std::vector<Census>> censuses;
  {
    // Also if a device fails. Its Values are then dropped, and never read against a later launch's slot.
    const auto frees = c10::make_scope_exit([&] { with_tape([&](Tape& tape) { tape.free_slots(*reading); }); });
    for (const auto& [device, count] : reading->counts) {
      if (count > 0) censuses[device] = runtime::read_censuses(device, count);
    }
  }
  with_tape([&](Tape&) {
    for (const ValuePtr& value : reading->values) {
      if (value->slot >= 0) value->census = censuses.at(value->device).at(value->slot);
      value->resolve();
    }
  });
  return true;
}

void clear_tape(bool is_forked) {
  with_tape([&](Tape& tape) { tape.clear(is_forked); });
}

void set_census_slots(int slots) {
  with_tape([&](Tape& tape) { tape.slots = std::clamp(slots, 1, kCensusSlots); });
}

}  // namespace safeops::watch
