// Which call made an autograd node. It goes by sequence numbers, so that the graph itself is not touched.
#pragma once

#include "torch/watch/values.h"

namespace safeops::watch {

// The one whose derivative this thread is computing.
std::optional<NodeId> running_node(std::string* name = nullptr);

// The running call made this thread's nodes from `begin` up to `end`. Its location is found if it is not given.
void note_nodes(uint64_t begin, uint64_t end, const Text& op, WatchedCall::Kind kind, Text location = {});
// Null if it was made before the watch, or before the calls that are still remembered.
WatchedCallPtr maker_of(NodeId node);
void forget_nodes();

}  // namespace safeops::watch
