// Note [The guard's entries]
//
// The guard replaces no kernel, so it holds no handle that could go stale. It takes keys at which an op has no kernel
// of its own, and passes a call on by redispatching.
//
// - BackendSelect is beneath autograd, transforms, subclasses and inference mode, so every call arrives there with
//   real tensors. It is all that a call needs if it raises: stock's derivative then never meets a bad index.
// - AutogradCPU and AutogradCUDA come before stock's derivative, which is registered for their alias and so is still
//   reached through AutogradOther. A call that goes on past a fault takes safeops' derivative there. A composite op
//   is seen there under its own name.
// - FuncTorchVmapMode comes before the vmap rules that turn a bad index into a valid one.
//
// Changing the dispatcher while another thread is inside an op can crash the process. So the entries are made once
// and never removed, and cost one load while the guard is off.
#pragma once

#include "torch/guard/call.h"

namespace safeops::guard {

// Those that this torch has.
const std::vector<Overload>& overloads();
// Does nothing the second time.
void install();

}  // namespace safeops::guard
