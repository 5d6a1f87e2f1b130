// Applies a scatter out of place, in place or to `out=`.
#pragma once

#include "torch/kernels.h"

namespace safeops::ops {

struct Update {
  Tensor index;
  Tensor source;
  ScatterAction action;
  Indexing indexing;
  CheckConfig check;
  Scalar alpha = 1;
  // False if the call has more to launch, and will wait for a fault only after that.
  bool is_last = true;

  // A source that is larger than its index, cut down to it.
  Tensor fitted_source() const;
};

// `out` may be undefined.
Tensor apply_update(const Tensor& input, const Update& update, const Tensor& out = {});
Tensor apply_in_place(const Tensor& input, const Update& update);

}  // namespace safeops::ops
