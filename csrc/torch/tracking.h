// Who has to see a call: a tracer, a transform, a dispatch mode, or autograd.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace safeops::ops {

inline bool has_plain_keys(c10::DispatchKeySet keys) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kPlain{Key::CPU,         Key::CUDA,         Key::AutogradCPU,     Key::AutogradCUDA,
                                       Key::AutocastCPU, Key::AutocastCUDA, Key::ADInplaceOrView, Key::BackendSelect};
  return (keys.raw_repr() & ~kPlain.raw_repr()) == 0;
}

// Whether these have real memory of their own, and nothing but autograd could come between an op and its kernel.
inline bool are_plain(at::TensorList tensors) {
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  c10::DispatchKeySet keys = local.included_ - local.excluded_;
  for (const at::Tensor& tensor : tensors) keys = keys | tensor.key_set();
  return has_plain_keys(keys);
}

inline bool is_above_autograd() {
  return !c10::impl::tls_local_dispatch_key_set().excluded_.has(c10::DispatchKey::AutogradFunctionality);
}

inline bool need_grad(at::TensorList tensors) {
  const auto requires_grad = [](const at::Tensor& tensor) { return tensor.requires_grad(); };
  return std::any_of(tensors.begin(), tensors.end(), requires_grad) && c10::GradMode::is_enabled() &&
         is_above_autograd();
}

inline bool has_tangent(const at::Tensor& tensor) { return tensor._fw_grad(0).defined(); }

inline bool have_tangents(at::TensorList tensors) {
  return std::any_of(tensors.begin(), tensors.end(), has_tangent) && is_above_autograd();
}

// A kernel may compute the result in any way, and give it a node for backward afterwards.
inline bool can_be_fused(at::TensorList tensors) { return are_plain(tensors) && !have_tangents(tensors); }

// Nobody will ask for a derivative, or needs to see the call.
inline bool are_untracked(at::TensorList tensors) {
  return are_plain(tensors) && !need_grad(tensors) && !have_tangents(tensors);
}

// `tensor.detach()`, which costs an allocation that most calls can do without.
inline at::Tensor without_derivative(const at::Tensor& tensor) {
  return are_untracked(tensor) ? tensor : tensor.detach();
}

}  // namespace safeops::ops
