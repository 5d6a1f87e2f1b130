// Sees every op on every thread through a global RecordFunction callback, which costs nothing once it is removed.
//
// Only the outermost op of a thread is watched. That is the one that the user wrote, and it is above autograd and
// autocast, so its parts need no census of their own.
#pragma once

#include "torch/watch/values.h"

namespace safeops::watch {

void start_observing();
void stop_observing(bool is_forked);
// Or else only the threads and tasks whose scope watches are observed.
void set_observes_everywhere(bool everywhere);

// An optimizer's step counts as one op, which Python records. Both take or give the ops that it has run unwatched.
std::optional<int64_t> exchange_stepping(std::optional<int64_t> skipped_ops);

struct Gradient {
  ValuePtr value;
  Description leaf;
};
// Those of leaves that were accumulated since the last call, and are not known to be finite. `owner` is a Scope's.
std::vector<Gradient> take_gradients(uint64_t owner);

// Those that were given a gradient since the last call.
std::vector<Tensor> take_leaves(uint64_t owner);

// Whether this thread is inside a torch.autograd.Function, as a reentrant checkpoint is.
bool is_in_function();

// While this lives, no op of this thread is watched.
class Unobserved {
 public:
  Unobserved();
  ~Unobserved();

 private:
  bool was_busy_;
};

}  // namespace safeops::watch
