// The ops that divide a dimension by counts or offsets, or fill a mask from a source.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorOperators.h>

#include "torch/allocation.h"
#include "torch/guard/checks.h"
#include "torch/kernels.h"
#include "torch/ops/arguments.h"

namespace safeops::guard::segments {

void scan_repeats(GuardedCall& call) {
  if (call.tensor(0).dim() != 1) return;
  check_lengths(call, "repeats", call.tensor(0), call[1].toOptional<int64_t>(), "output_size");
}

// A negative count is 0. The result is cut off at `output_size`, or filled up to it with the last element.
void fit_repeats(GuardedCall& call) {
  const Tensor repeats = call.tensor(0);
  if (is_empty(repeats)) return;
  call[0] = call[1].isNone() ? repeats.clamp_min(0) : sanitized_lengths(repeats, call[1].toSymInt(), true);
}

SymInt reduced_size(GuardedCall& call) { return call.tensor("data").sym_size(call["axis"].toInt()); }

void scan_segments(GuardedCall& call) {
  const int64_t size = reduced_size(call).expect_int();
  if (call.tensor("offsets").defined()) return check_offsets(call, "offsets", call.tensor("offsets"), size);
  if (!call.tensor("lengths").defined()) return;
  const bool may_fall_short = call["unsafe"].toOptional<bool>().value_or(true);
  check_lengths(call, "lengths", call.tensor("lengths"), size, "the size of data along axis", may_fall_short);
}

// A segment ends where the data does, and one that would end before it starts is empty.
void fit_segments(GuardedCall& call) {
  if (call.tensor("offsets").defined()) {
    call["offsets"] = sanitized_offsets(call.tensor("offsets"), reduced_size(call));
  } else if (call.tensor("lengths").defined()) {
    call["lengths"] = sanitized_lengths(call.tensor("lengths"), reduced_size(call), false);
    call["unsafe"] = true;
  }
}

// The groups divide the one dimension that is not batched.
SymInt grouped_size(GuardedCall& call) {
  const Tensor &first = call.tensor(0), &second = call.tensor(1);
  if (first.dim() != 2) return second.sym_size(-1);
  if (second.dim() != 2) return first.sym_size(0);
  return first.sym_size(1) * (first.scalar_type() == at::ScalarType::Float4_e2m1fn_x2 ? 2 : 1);
}

// What each offset but the last must be a multiple of. Stock's CUTLASS kernels need every group to start on 16 bytes,
// which it does by itself unless the offsets divide a contiguous dimension.
int64_t group_alignment(GuardedCall& call) {
  const Tensor &first = call.tensor(0), &second = call.tensor(1);
  const int architecture = runtime::architecture(kernels::device_number(first));
  const bool is_scaled = call["scale_a"].isTensor() || call["scale_a"].isList();
  const bool is_bfloat16 = first.scalar_type() == at::kBFloat16 && second.scalar_type() == at::kBFloat16 &&
                           call["out_dtype"].toOptional<at::ScalarType>().value_or(at::kBFloat16) == at::kBFloat16;
  if (!(is_scaled ? architecture == 9 : is_bfloat16 && (architecture == 9 || architecture == 10))) return 1;
  const auto is_by_columns = [](const Tensor& matrix) {
    return matrix.sym_stride(-2) == 1 && matrix.sym_stride(-1) >= matrix.sym_size(-2);
  };
  const int64_t of_operands = 16 / first.element_size(), of_result = 8;
  if (first.dim() != 2) return is_by_columns(second) ? of_result : of_operands;
  if (second.dim() != 2) return is_by_columns(first) ? of_operands : 1;
  return !is_by_columns(first) || is_by_columns(second) ? of_operands : 1;
}

Tensor misalignment(const Tensor& offsets, int64_t alignment) {
  const Tensor excess = offsets.remainder(alignment);
  excess.slice(-1, -1).zero_();
  return excess;
}

void scan_groups(GuardedCall& call) {
  const Tensor& offsets = call.tensor("offs");
  if (!offsets.defined()) return;
  const int64_t size = grouped_size(call).expect_int(), alignment = group_alignment(call);
  check_offsets(call, "offs", offsets, size);
  if (alignment == 1) return;
  check_where(call, "offs", (misalignment(offsets, alignment) != 0) & ~is_outside(offsets, size + 1), offsets,
              c10::str("but with these strides this GPU needs a multiple of ", alignment));
}

// An offset that is not aligned is rounded down.
void fit_groups(GuardedCall& call) {
  if (!call.tensor("offs").defined()) return;
  const Tensor offsets = sanitized_offsets(call.tensor("offs"), grouped_size(call));
  const int64_t alignment = group_alignment(call);
  call["offs"] = alignment == 1 ? offsets : offsets - misalignment(offsets, alignment);
}

// Both ops take the tensor that the mask broadcasts with, and then the mask.
Tensor whole_mask(GuardedCall& call) {
  TORCH_CHECK(call.tensor(1).scalar_type() == at::kBool, "masked_scatter(): the mask must be boolean");
  return broadcast(call.tensor(1), at::infer_size_symdimvector(call.tensor(0).sym_sizes(), call.tensor(1).sym_sizes()));
}

SymInt source_size(GuardedCall& call) {
  if (call[2].isTensor()) return call.tensor(2).sym_numel();
  SymInt size = 1;
  for (const SymInt& each : call[2].toSymIntVector()) size *= each;
  return size;
}

Tensor past_the_source(GuardedCall& call, const Tensor& mask) {
  return mask & (mask.reshape(-1).cumsum(0) > source_size(call)).view_symint(mask.sym_sizes());
}

void scan_mask(GuardedCall& call) {
  const Tensor mask = whole_mask(call);
  const int64_t available = source_size(call).expect_int();
  if (mask.numel() <= available || (is_on_host(mask) && mask.count_nonzero().item<int64_t>() <= available)) return;
  check_mask(call, "mask", past_the_source(call, mask),
             json::array("MaskTooLarge", mask.sizes(), broadcast_axes(call.tensor(1), mask.sym_sizes()), available));
}

// The mask ends where the source does.
void fit_mask(GuardedCall& call) {
  const Tensor mask = whole_mask(call);
  call[1] = mask & ~past_the_source(call, mask);
}

const bool kAdded = add_rules({
    {.op = "repeat_interleave",
     .aten_ops = {"repeat_interleave.Tensor"},
     .scan = scan_repeats,
     .sanitize = fit_repeats,
     .is_checked_by_stock = true},
    {.op = "segment_reduce",
     .aten_ops = {"segment_reduce", "_segment_reduce_backward"},
     .scan = scan_segments,
     .sanitize = fit_segments,
     .is_checked_by_stock = true},
    {.op = "_grouped_mm",
     .aten_ops = {"_grouped_mm"},
     .scan = scan_groups,
     .sanitize = fit_groups,
     .reads = {"self", "mat2"}},
    {.op = "_scaled_grouped_mm",
     .aten_ops = {"_scaled_grouped_mm", "_scaled_grouped_mm_v2"},
     .scan = scan_groups,
     .sanitize = fit_groups,
     .reads = {"self", "mat2"}},
    {.op = "masked_scatter",
     .aten_ops = {"masked_scatter", "masked_scatter_", "masked_scatter_backward"},
     .scan = scan_mask,
     .sanitize = fit_mask,
     .is_checked_by_stock = true},
});

}  // namespace safeops::guard::segments
