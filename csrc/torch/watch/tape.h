// The Values that were last written to each tensor's memory, and those whose census is still in flight.
#pragma once

#include <c10/util/FunctionRef.h>

#include "torch/watch/values.h"

namespace safeops::watch {

// The dense tensor that holds its floats. Undefined if it has none that can be read.
Tensor floats_of(const Tensor& tensor);

// Gives a Value its call, inputs and operands. On the host that is needed only if it turns out not to be finite.
using Describe = c10::function_ref<void(Value&)>;

// Each function below takes what `floats_of` gave.
// `floats` has just been written. `sampled` are the operands that its census reads.
ValuePtr record(const Tensor& floats, c10::ArrayRef<Tensor> sampled, Describe describe);
// The same where it cannot be read yet, or is not worth it.
void record_unread(const Tensor& floats, Describe describe);

bool is_on_tape(const Tensor& floats);
// What earlier ops left there, with no new census.
c10::SmallVector<ValuePtr, 3> writers_of(const Tensor& floats);
void forget(const Tensor& floats);
bool is_quickly_seen_to_be_finite(const Tensor& floats);

struct Look {
  bool needs_positions = false;  // those in this very tensor, and not in another view of its memory
  bool distrusts_host = false;   // NumPy, for one, writes host memory unseen
};
// What it holds now.
ValuePtr look(const Tensor& floats, Look how, c10::function_ref<WatchedCallPtr()> reader);

// The last Value that the program read as a number, or tested for NaN. It may be about to stop because of that.
ValuePtr exchange_last_tested(uint64_t owner, ValuePtr value);

// Waits for the censuses in flight, and resolves every Value. False during the capture of a graph.
bool settle();
// After a fork the censuses in flight are the parent's, and cannot be read.
void clear_tape(bool is_forked);
// For tests.
void set_census_slots(int slots);

}  // namespace safeops::watch
