// The ops that take the positions of maxima, and the one that takes where its windows lie.
#include <ATen/TensorOperators.h>
#include <ATen/ops/max_unpool2d.h>
#include <ATen/ops/max_unpool3d.h>

#include "torch/guard/checks.h"

namespace safeops::guard::pooling {

SymInt product(ShapeRef sizes) { return std::accumulate(sizes.begin(), sizes.end(), SymInt(1), std::multiplies()); }

void scan_unpooled(GuardedCall& call) {
  check_range(call, {"indices", call.tensor(1), product(call[2].toSymIntVector()).expect_int()});
}

// A bad position writes nothing: it goes to one more row, which is then cut off.
void unpool_with_a_spare_row(GuardedCall& call) {
  const std::vector<SymInt> shape = call[2].toSymIntVector();
  TORCH_CHECK(shape.size() == 2 || shape.size() == 3, "output_size must have two or three elements");
  std::vector<SymInt> larger = shape;
  larger[0] += 1;
  const Tensor& input = call.tensor(0);
  const Tensor indices = call.tensor(1).masked_fill(is_outside(call.tensor(1), product(shape)), product(shape));
  const Tensor result =
      call.arguments().size() < 5
          ? at::max_unpool2d_symint(input, indices, larger)
          : at::max_unpool3d_symint(input, indices, larger, call[3].toIntVector(), call[4].toIntVector());
  call.finish({result.narrow_symint(-std::ssize(shape), 0, shape[0]).clone(result.suggest_memory_format())});
}

// `kLow` is -1 where stock takes that for a window with no maximum. A bad position passes no gradient on.
template <size_t kDims, int64_t kLow = 0>
Rule backward_rule(Text op, const char* aten_op) {
  static constexpr auto plane = [](GuardedCall& call) {
    const ShapeRef sizes = call.tensor("self").sym_sizes();
    return product(sizes.slice(sizes.size() - std::min(kDims, sizes.size())));
  };
  const Step scan = [](GuardedCall& call) {
    const int64_t size = plane(call).expect_int() - kLow;
    check_range(call, {.name = "indices", .index = call.tensor("indices"), .size = size, .low = kLow});
  };
  const Step sanitize = [](GuardedCall& call) {
    const Tensor is_bad = is_outside(call.tensor("indices"), plane(call));
    call["indices"] = call.tensor("indices").masked_fill(is_bad, 0);
    call["grad_output"] = call.tensor("grad_output").masked_fill(is_bad, 0);
  };
  return {std::move(op), {aten_op}, scan, sanitize};
}

// A sample should be in [0, 1], but only its fraction matters, so stock copes with any that leaves room for one.
Tensor is_unusable(const Tensor& samples) { return ~(samples.abs() <= 1024); }

void scan_samples(GuardedCall& call) {
  const Tensor& samples = call.tensor("random_samples");
  check_where(call, "_random_samples", is_unusable(samples), samples, "outside [0, 1]");
}

void zero_bad_samples(GuardedCall& call) {
  const Tensor samples = call.tensor("random_samples");
  call["random_samples"] = samples.masked_fill(is_unusable(samples), 0);
}

const bool kAdded = add_rules({
    {.op = "max_unpool2d",
     .aten_ops = {"max_unpool2d"},
     .scan = scan_unpooled,
     .sanitize = unpool_with_a_spare_row,
     .is_checked_by_stock = true},
    {.op = "max_unpool3d",
     .aten_ops = {"max_unpool3d"},
     .scan = scan_unpooled,
     .sanitize = unpool_with_a_spare_row,
     .is_checked_by_stock = true},
    {.op = "fractional_max_pool2d",
     .aten_ops = {"fractional_max_pool2d"},
     .scan = scan_samples,
     .sanitize = zero_bad_samples,
     .reads = {"random_samples"}},
    {.op = "fractional_max_pool3d",
     .aten_ops = {"fractional_max_pool3d"},
     .scan = scan_samples,
     .sanitize = zero_bad_samples,
     .reads = {"random_samples"}},
    backward_rule<2, -1>("max_pool2d", "max_pool2d_with_indices_backward"),
    backward_rule<3, -1>("max_pool3d", "max_pool3d_with_indices_backward"),
    backward_rule<2>("adaptive_max_pool2d", "adaptive_max_pool2d_backward"),
    backward_rule<3>("adaptive_max_pool3d", "adaptive_max_pool3d_backward"),
    backward_rule<2>("fractional_max_pool2d", "fractional_max_pool2d_backward"),
    backward_rule<3>("fractional_max_pool3d", "fractional_max_pool3d_backward"),
});

}  // namespace safeops::guard::pooling
