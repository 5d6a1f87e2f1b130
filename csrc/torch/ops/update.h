// Applies a scatter out of place, in place or to `out=`.
#pragma once

#include "torch/kernels.h"

namespace safeops::ops {

struct Update {
  Tensor index;
  Tensor source;  // undefined if there is a `value`
  ScatterAction action;
  Indexing indexing;
  CheckConfig check;
  Scalar alpha = 1;
  // False if the call has more to launch, and will wait for a fault only after that.
  bool is_last = true;
  std::optional<Scalar> value{};  // to assign
  bool include_self = true;
  Divisor divisor = Divisor::kNone;
  bool is_scanned = false;  // see ScatterOptions

  // The tensors that it reads. The index stands in for a source that is not there.
  std::array<Tensor, 2> inputs() const { return {index, source.defined() ? source : index}; }
};

// `out` may be undefined.
Tensor apply_update(const Tensor& input, const Update& update, const Tensor& out = {});
// It writes only what the indices name. It costs O(indices), unless a derivative needs the old values or the counts.
Tensor apply_in_place(const Tensor& input, const Update& update);
// `write_back` for the result of `update`, which leaves the rest of `input` to whoever else is updating it.
Tensor write_back_named(const Tensor& input, const Tensor& result, const Update& update);

}  // namespace safeops::ops
