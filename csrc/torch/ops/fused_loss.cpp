#include "torch/ops/fused_loss.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/nll_loss2d_backward.h>
#include <ATen/ops/nll_loss_backward.h>

#include "core/loss.h"
#include "torch/jobs.h"
#include "torch/ops/losses.h"
#include "torch/ops/scan.h"
#include "torch/primitive.h"
#include "torch/tracking.h"

namespace safeops::ops::losses {
namespace {

bool is_autocasting(c10::DispatchKey key) { return !c10::impl::tls_is_dispatch_key_excluded(key); }

// Its tensors are the log-probabilities, the sanitized labels, the total weight, and the weights if there are any.
class StockGradient final : public Primitive {
 public:
  StockGradient() : Primitive("SafeopsNllLossBackward") {}

  Tensors save(const Arguments& arguments, const Tensor&, bool) const override { return Tensors(arguments.tensors); }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool> needed, const Saved& saved) const override {
    scan::require_finite(grad, saved.check);
    const Tensor &input = saved.tensors[0], &labels = saved.tensors[1], &total_weight = saved.tensors[2];
    const auto weight = saved.tensors.size() > 3 ? std::optional(saved.tensors[3]) : std::nullopt;
    const int64_t reduction = saved.extras[0].toInt(), ignore_index = saved.extras[1].toInt();
    Tensors grads(needed.size());
    if (input.dim() == 2) {
      grads[0] = at::nll_loss_backward(grad, input, labels, weight, reduction, ignore_index, total_weight);
      return grads;
    }
    const auto as_image = [](const Tensor& tensor, int64_t dim) {
      return tensor.contiguous().flatten(dim).unsqueeze(dim);
    };
    grads[0] = at::nll_loss2d_backward(grad.dim() > 0 ? as_image(grad, 1) : grad, as_image(input, 2),
                                       as_image(labels, 1), weight, reduction, ignore_index, total_weight)
                   .view_symint(saved.shape);
    return grads;
  }
};

const Primitive& kStockGradient = *new StockGradient;

// `sanitized` and `total_weight` may be undefined.
Tensor launch_loss(const Tensor& input, const Tensor& target, const Tensor& weight, int64_t ignore_index,
                   int64_t reduction, const Tensor& sanitized, const Tensor& total_weight, const CheckConfig& check) {
  using namespace kernels;
  const Tensor out = empty(input, reduction == at::Reduction::None ? target.sizes() : at::IntArrayRef());
  const Tensor by_place = input.dim() > 3 ? input.flatten(2) : input, labels = target.contiguous();
  const View values = view_of(by_place);
  const int64_t places = labels.numel() / labels.size(0);
  const auto data_of = [](const Tensor& tensor, bool is_written) {
    return tensor.defined() ? view_of(tensor, is_written).data : nullptr;
  };
  const CheckConfig named = check.named(check.index_name, "output");
  const Loss loss{.kind = reduction == at::Reduction::None   ? Loss::kEach
                          : reduction == at::Reduction::Mean ? Loss::kMean
                                                             : Loss::kSum,
                  .count = labels.numel(),
                  .places = places,
                  .by_places = Divider::by(places),
                  .labels = view_of(labels).data,
                  .rule = {input.size(1), ignore_index, true},
                  .reports = static_cast<bool>(named.index_name),
                  .finite = finite_test(dtype_of(input), finite_of(named)),
                  .log_probabilities = values.data,
                  .sample_stride = values.byte_stride(0),
                  .class_stride = values.byte_stride(1),
                  .place_stride = values.rank > 2 ? values.byte_stride(2) : 0,
                  .weights = data_of(weight, false),
                  .out = data_of(out, true),
                  .total_weight = data_of(total_weight, true),
                  .sanitized = data_of(sanitized, true)};
  launch(plan_loss(loss, dtype_of(input), values.element_size), input, named, [&] {
    return json::array("Loss", json::Encoded{index_scan_operands(named.index_name, target, loss.rule, 1)},
                       json::Encoded{value_scan_operands(named.value_name, out)});
  });
  return out;
}

}  // namespace

bool suits_fused_loss(const Tensor& input, const Tensor& target, const Tensor& weight) {
  if (is_on_host(input) || !can_be_fused({input, target}) ||
      (input.is_cpu() && is_autocasting(c10::DispatchKey::AutocastCPU)))
    return false;
  const auto is_beside = [&](const Tensor& other) {
    return other.device() == input.device() && other.layout() == at::kStrided;
  };
  const bool weight_fits = !weight.defined() || (can_be_fused(weight) && !weight.requires_grad() && is_beside(weight) &&
                                                 weight.scalar_type() == input.scalar_type() && input.dim() > 1 &&
                                                 weight.sizes() == input.sizes().slice(1, 1));
  return input.dim() > 1 && input.numel() > 0 && is_real_float(kernels::dtype_of(input)) && is_beside(target) &&
         target.scalar_type() == at::kLong && are_labels(input, target) && weight_fits;
}

Tensor fused_loss(Tensor input, const Tensor& target, Tensor weight, int64_t ignore_index, int64_t reduction,
                  const CheckConfig& check) {
  // Autocast runs stock's kernel in float32, and may have left a softmax so.
  if (input.is_cuda() && input.element_size() == 2 && is_autocasting(c10::DispatchKey::AutocastCUDA))
    input = input.to(at::kFloat);
  if (weight.defined()) weight = weight.to(input.scalar_type()).contiguous();
  if (!need_grad(input)) return launch_loss(input, target, weight, ignore_index, reduction, {}, {}, check);
  Tensors tensors{input, empty(target, target.sizes()), empty(input, {})};
  if (weight.defined()) tensors.push_back(weight);
  return kStockGradient.differentiate({tensors, {reduction, ignore_index}, {}, check}, [&] {
    return launch_loss(input, target, weight, ignore_index, reduction, tensors[1], tensors[2], check);
  });
}

}  // namespace safeops::ops::losses
