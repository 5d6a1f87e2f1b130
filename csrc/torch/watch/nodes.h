// Which call made an autograd node. It goes by sequence numbers, so that the graph itself is not touched.
#pragma once

#include "torch/watch/values.h"

namespace safeops::watch {

// This thread's nodes from `begin` up to `end`.
void note_nodes(uint64_t begin, uint64_t end, CallPtr call);
// Null if it was made before the watch, or before the calls that are still remembered.
CallPtr maker_of(NodeId node);
void forget_nodes();

}  // namespace safeops::watch
