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
// It costs O(indices) and writes only what they name, unless a derivative needs the old values or the counts.
Tensor apply_in_place(const Tensor& input, const Update& update);

}  // namespace safeops::ops
