// What the lookups share with the other moves.
#pragma once

#include "torch/guard/call.h"

namespace safeops::guard {

inline bool always(GuardedCall&) { return true; }

// Stock lets any index pass when there is nothing to move.
bool is_read(const Tensor& index, const Tensor& table, int64_t dim);
void scan_along(GuardedCall& call, const Text& name, const Tensor& index, const Tensor& table, int64_t dim,
                bool wraps = false);
// A DTensor masks the indices that are not in its shard, and so also those that are in none.
void scan_sharded(GuardedCall& call, const Text& name, const Tensor& index, const Tensor& table, int64_t dim);

}  // namespace safeops::guard
