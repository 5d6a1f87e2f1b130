// The functions of safeops.torch_scatter that take a CSR pointer.
//
// Floats along dimension 0 are bags of consecutive rows: a thread owns a segment, so there are no atomics, and results
// repeat bit for bit. Anything else has its pointer turned into an index.
#include <ATen/TensorOperators.h>

#include "torch/allocation.h"
#include "torch/bag_kernels.h"
#include "torch/ops/arguments.h"
#include "torch/ops/destination.h"
#include "torch/ops/groups.h"
#include "torch/ops/linear.h"
#include "torch/ops/means.h"
#include "torch/ops/segment_op.h"
#include "torch/tracking.h"

namespace safeops::ops::csr {
namespace {

Tensor sums_of(const Tensor& src, const Tensor& indptr, BagMode mode, const CheckConfig& check);
Tensor repeated(const Tensor& src, const Tensor& indptr, const SymInt& length, const CheckConfig& check);

SymInt segment_count(const Tensor& indptr) { return (indptr.sym_size(-1) - 1).max(0); }

// With `args`, each extreme's position is put there too.
Tensor reduced(const Tensor& src, const Tensor& indptr, BagMode mode, const CheckConfig& check,
               Tensor* args = nullptr) {
  require(src.dim() > 0 && indptr.dim() == 1, "segments lie along dimension 0");
  at::DimVector shape(src.sizes());
  shape[0] = segment_count(indptr).expect_int();
  const Tensor out = empty(src, shape);
  if (args) *args = empty(src, shape, at::kLong);
  kernels::reduce_segments(out, args ? *args : Tensor(), src, indptr, mode, check);
  return out;
}

class Numbers final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override {
    return kernels::segment_numbers(arguments.tensors[0], arguments.extras[0].toInt(), arguments.check);
  }
};

// A sum or a mean. The transpose of a sum is Repeat.
class Sum final : public Primitive {
 public:
  using Primitive::Primitive;

  static BagMode mode_of(const Arguments& arguments) {
    return arguments.extras[0].toBool() ? BagMode::kMean : BagMode::kSum;
  }

  Tensor compute(const Arguments& arguments) const override {
    return reduced(arguments.tensors[0], arguments.tensors[1], mode_of(arguments), arguments.check);
  }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool>, const Saved& saved) const override {
    const Tensor& indptr = saved.tensors[0];
    if (mode_of(saved) == BagMode::kSum || is_empty(grad))
      return {repeated(grad, indptr, saved.shape[0], saved.check), Tensor()};
    at::DimVector along_rows(grad.dim(), 1);
    along_rows[0] = -1;
    const Tensor counts = indptr.to(at::kLong).clamp(0, saved.shape[0]).diff().view(along_rows);
    return {repeated(means::divided(grad, counts, saved.check), indptr, saved.shape[0], saved.check), Tensor()};
  }

  Tensor tangent(at::TensorList tangents, const Saved& saved) const override {
    return sums_of(tangents[0], saved.tensors[0], mode_of(saved), saved.check);
  }
};

class Repeat final : public Primitive {
 public:
  using Primitive::Primitive;

  Tensor compute(const Arguments& arguments) const override {
    const auto& [tensors, extras, indexing, check] = arguments;
    const Tensor numbers = kernels::segment_numbers(tensors[1], extras[0].toInt(), check);
    return linear::gather(tensors[0], numbers, kRows, check.named({}, check.value_name));
  }

  Tensors backward(const Tensor& grad, c10::ArrayRef<bool>, const Saved& saved) const override {
    return {sums_of(grad, saved.tensors[0], BagMode::kSum, saved.check), Tensor()};
  }

  Tensor tangent(at::TensorList tangents, const Saved& saved) const override {
    return repeated(tangents[0], saved.tensors[0], saved.extras[0].toSymInt(), saved.check);
  }
};

const Primitive& kNumbers = *new Numbers("segment_numbers", nullptr, "Tensor indptr, SymInt length");
const Primitive& kSum =
    *new Sum("sum_segments", "SafeopsSumSegmentsBackward", "Tensor src, Tensor indptr, bool is_mean");
const Primitive& kRepeat =
    *new Repeat("repeat_rows", "SafeopsRepeatRowsBackward", "Tensor src, Tensor indptr, SymInt length");

Tensor sums_of(const Tensor& src, const Tensor& indptr, BagMode mode, const CheckConfig& check) {
  return kSum({{src, indptr}, IValue(mode == BagMode::kMean), kRows, check});
}

Tensor repeated(const Tensor& src, const Tensor& indptr, const SymInt& length, const CheckConfig& check) {
  return kRepeat({{src, indptr}, IValue(length), kRows, check});
}

// The checked arguments of a call.
struct Segmented {
  Segmented(const Tensor& src, const Tensor& indptr, const Tensor& out, const CheckConfig& check)
      : src(src), indptr(indptr), out(out), check(check), dim(indptr.dim() - 1) {
    require_tensors(check, {{"src", src}, {"indptr", indptr}, {"out", out}});
    require_index_dtype(check, {"indptr", indptr});
    bool fits = dim >= 0 && dim < src.dim();
    for (int64_t axis = 0; fits && axis < dim; ++axis)
      fits = indptr.sym_size(axis) == src.sym_size(axis) || indptr.sym_size(axis) == 1;
    TORCH_CHECK(fits, From{check}, "indptr ", indptr.sym_sizes(), " must broadcast to the first dimensions of src ",
                src.sym_sizes(), ", apart from its last");
  }

  bool are_bags() const { return dim == 0 && is_real_float(kernels::dtype_of(src)); }
  Tensor numbers(const SymInt& length) const {
    return kNumbers({indptr, IValue(length), kRows, check.named("indptr", {})});
  }

  void require_out(const SymInt& length) const {
    Shape shape = shape_of(src);
    shape[dim] = length;
    TORCH_CHECK(!out.defined() || (out.sym_sizes() == ShapeRef(shape) && out.scalar_type() == src.scalar_type()),
                From{check}, "out must be ", dtype_name(src), " ", ShapeRef(shape), ", but is ", dtype_name(out), " ",
                out.sym_sizes());
  }
  Tensor finish(const Tensor& result) const { return out.defined() ? overwrite(check, out, result, {}) : result; }

  const Tensor &src, &indptr, &out;
  const CheckConfig& check;
  int64_t dim;
};

std::tuple<Tensor, Tensor> reduce(const Segmented& call, BagMode mode, bool wants_args) {
  const auto& [src, indptr, out, check, dim] = call;
  call.require_out(segment_count(indptr));
  const bool is_extreme = mode == BagMode::kMax || mode == BagMode::kMin;
  Tensor result, args;
  if (call.are_bags() && !is_extreme) {
    result = sums_of(src, indptr, mode, check);
  } else if (call.are_bags() && can_be_fused({src, indptr})) {
    result = reduced(without_derivative(src), indptr, mode, check, wants_args || need_grad(src) ? &args : nullptr);
    if (need_grad(src)) result = linear::as_gathered(result, src, args, true, {}, check.silent());
  } else {
    const Groups groups(src, call.numbers(src.sym_size(dim)), dim, {}, segment_count(indptr), check.named({}, "src"));
    if (!is_extreme) return {call.finish(mode == BagMode::kMean ? groups.mean(src, {}) : groups.sum(src)), args};
    std::tie(result, args) =
        groups.extreme_of_segments(src, mode == BagMode::kMax ? ScatterAction::kMax : ScatterAction::kMin, wants_args);
  }
  return {call.finish(result), args};
}

Tensor segment(const CheckConfig& check, const Tensor& src, const Tensor& indptr, std::string_view name,
               const Tensor& out) {
  const auto found = std::find(std::begin(kBagModeNames), std::end(kBagModeNames), name == "add" ? "sum" : name);
  TORCH_CHECK_VALUE(found != std::end(kBagModeNames), From{check},
                    "reduce must be sum, add, mean, min or max, but is '", name, "'");
  return std::get<0>(reduce({src, indptr, out, check}, static_cast<BagMode>(found - kBagModeNames), false));
}

template <BagMode kMode>
Tensor total(const CheckConfig& check, const Tensor& src, const Tensor& indptr, const Tensor& out) {
  return std::get<0>(reduce({src, indptr, out, check}, kMode, false));
}

template <BagMode kMode>
std::tuple<Tensor, Tensor> extreme(const CheckConfig& check, const Tensor& src, const Tensor& indptr,
                                   const Tensor& out) {
  return reduce({src, indptr, out, check}, kMode, true);
}

// A compiler passes `length`, which is otherwise that of `out` or the last entry of `indptr`.
Tensor gather(const CheckConfig& check, const Tensor& src, const Tensor& indptr, std::optional<SymInt> length,
              const Tensor& out) {
  const Segmented call(src, indptr, out, check);
  const int64_t dim = call.dim;
  TORCH_CHECK(src.sym_size(dim) == segment_count(indptr), From{check}, "indptr ", indptr.sym_sizes(),
              " must have one more entry than src ", src.sym_sizes(), " has along dimension ", dim);
  if (out.defined() && out.dim() == src.dim()) length = out.sym_size(dim);
  if (!length) length = is_empty(indptr) ? 0 : (dim > 0 ? indptr.max() : indptr.select(0, -1)).item().toSymInt().max(0);
  call.require_out(*length);
  if (call.are_bags() && !out.defined()) return repeated(src, indptr, *length, check);
  Shape index_shape(src.sym_sizes().slice(0, dim));
  index_shape.push_back(*length);
  Tensor numbers = broadcast(call.numbers(*length), index_shape);
  const Tensor result = linear::gather(src, numbers, {dim, dim}, check.named({}, "src"));
  if (!out.defined()) return result;
  while (numbers.dim() < src.dim()) numbers = numbers.unsqueeze(-1);
  return call.finish(where_any_dtype(numbers < 0, out, result));  // a row in no segment keeps what it held
}

const bool kDefined[] = {
    define_segment_op("segment_csr", "indptr", ", str reduce", segment),
    define_segment_op("segment_sum_csr", "indptr", "", total<BagMode::kSum>),
    define_segment_op("segment_add_csr", "indptr", "", total<BagMode::kSum>),
    define_segment_op("segment_mean_csr", "indptr", "", total<BagMode::kMean>),
    define_segment_op("segment_min_csr", "indptr", "", extreme<BagMode::kMin>),
    define_segment_op("segment_max_csr", "indptr", "", extreme<BagMode::kMax>),
    define_segment_op("gather_csr", "indptr", ", SymInt? length", gather),
};

}  // namespace
}  // namespace safeops::ops::csr
