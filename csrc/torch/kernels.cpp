#include "torch/kernels.h"

#include <ATen/Context.h>

#include "torch/allocation.h"
#include "torch/spec.h"

namespace safeops::ops {
namespace kernels {
namespace {

View index_view_of(const Tensor& index) {
  require(index.scalar_type() == at::kLong || index.scalar_type() == at::kInt, "an index must be int32 or int64");
  return view_of(index);
}

// A table as the kernel sees it, with the dimensions that its index counts through made one.
class FlatTable {
 public:
  FlatTable(const Tensor& table, const Indexing& indexing, bool is_written) {
    indexing.require_within(table.dim());
    const int64_t first = indexing.dim, last = first + indexing.span - 1;
    if (first < last && !table.is_contiguous()) flattened_ = table.flatten(first, last);
    view = view_of(flattened_.defined() ? flattened_ : table, is_written);
    if (first == last || flattened_.defined()) return;
    sizes_ = table.sizes();
    for (int64_t dim = first; dim < last; ++dim) sizes_[last] *= sizes_[dim];
    sizes_.erase(sizes_.begin() + first, sizes_.begin() + last);
    strides_.resize(sizes_.size(), 1);
    for (size_t dim = sizes_.size() - 1; dim > 0; --dim) strides_[dim - 1] = strides_[dim] * sizes_[dim];
    view = {view.data, static_cast<int>(sizes_.size()), sizes_.data(), strides_.data(), view.element_size};
  }

  View view;

 private:
  Tensor flattened_;
  at::DimVector sizes_, strides_;
};

Finite finite_of(const CheckConfig& check) {
  return !check.checks_values() ? Finite::kOff : check.finite_is(FiniteMode::kNan) ? Finite::kNan : Finite::kAll;
}

void require_one_device(const Tensor& first, const Tensor& second) {
  require(!second.defined() || first.device() == second.device(), "all tensors must be on one device");
}

Request request_for(Action action, const View& table, const Tensor& like_table, const Tensor& index,
                    const Tensor& dense, const Indexing& indexing, const CheckConfig& check) {
  require_one_device(like_table, index);
  require_one_device(like_table, dense);
  const at::ScalarType type = like_table.scalar_type();
  require(dense.scalar_type() == type, "the source and the destination must have the same dtype");
  return {.action = action,
          .dtype = dtype_of(dense),
          .table = table,
          .index = index_view_of(index),
          .dense = view_of(dense, action == Action::kGather),
          .dim = indexing.dim,
          .batch_dims = indexing.batch_dims,
          .skipped = indexing.skipped,
          .reports_indices = static_cast<bool>(check.index_name),
          .finite = finite_of(check),
          .wraps = indexing.wraps,
          .is_signed = type != at::kByte && type != at::kUInt16 && type != at::kUInt32 && type != at::kUInt64};
}

template <class Operands>
void launch(Job&& job, const Tensor& beside, const CheckConfig& check, const Operands& operands,
            bool is_in_place = false) {
  Tensor workspace;  // from torch's allocator, which keeps it for the stream and has its own out-of-memory error
  const auto allocate = [&](size_t bytes) {
    workspace = empty(beside, static_cast<int64_t>(bytes), at::kByte);
    return static_cast<char*>(workspace.mutable_data_ptr());
  };
  const Text& subject = check.index_name ? check.index_name : check.value_name;
  runtime::launch(job, {{check.op, subject, check.is_backward, check.place, device_number(beside)},
                        check.options.on_fault.value_or(OnFault::kRaise),
                        is_in_place,
                        std::cref(operands),
                        std::cref(allocate)});
}

void announce(const CheckConfig& check, const Tensor& written, std::initializer_list<const Tensor*> read) {
  const WriteObserver observer = write_observer.load(std::memory_order_relaxed);
  if (!observer) return;
  c10::SmallVector<Tensor, 2> tensors;
  for (const Tensor* tensor : read) tensors.push_back(*tensor);
  observer(check.op, written, tensors);
}

// Operands are the name and the fields of a class in safeops/_faults/explain.py.
std::string index_layout(const Tensor& index, const CheckConfig& check) {
  return json::array("IndexLayout", check.index_name, index.sizes(), index.strides());
}

std::string move_operands(const Tensor& table, const Tensor& index, const Indexing& indexing, const CheckConfig& check,
                          bool reads_table) {
  return json::array("Move", json::Encoded{encode(indexing)}, reads_table, json::Encoded{index_layout(index, check)},
                     check.value_name, name_of(table.scalar_type()), table.sizes());
}

}  // namespace

std::atomic<WriteObserver> write_observer = nullptr;

Dtype dtype_of(const Tensor& tensor) {
  using at::ScalarType;
  switch (tensor.scalar_type()) {
    case ScalarType::Bool: return Dtype::kBool;
    case ScalarType::Byte:
    case ScalarType::Char: return Dtype::kInt8;
    case ScalarType::UInt16:
    case ScalarType::Short: return Dtype::kInt16;
    case ScalarType::UInt32:
    case ScalarType::Int: return Dtype::kInt32;
    case ScalarType::UInt64:
    case ScalarType::Long: return Dtype::kInt64;
    case ScalarType::Half: return Dtype::kHalf;
    case ScalarType::BFloat16: return Dtype::kBFloat16;
    case ScalarType::Float: return Dtype::kFloat;
    case ScalarType::Double: return Dtype::kDouble;
    case ScalarType::ComplexHalf: return Dtype::kComplexHalf;
    case ScalarType::ComplexFloat: return Dtype::kComplexFloat;
    case ScalarType::ComplexDouble: return Dtype::kComplexDouble;
    case ScalarType::Float8_e5m2: return Dtype::kFloat8E5M2;
    case ScalarType::Float8_e4m3fn: return Dtype::kFloat8E4M3;
    default: return Dtype::kOpaque;
  }
}

void require_dense(const Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      (tensor.is_cpu() || tensor.is_cuda()) && tensor.layout() == at::kStrided && !tensor.is_quantized(),
      "safeops: takes dense tensors on the CPU or on CUDA, but got a ", tensor.toString());
}

View view_of(const Tensor& tensor, bool is_written) {
  require_dense(tensor);
  // A mutable pointer would make a copy-on-write tensor copy.
  void* data = is_written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  const View view{static_cast<char*>(data), static_cast<int>(tensor.dim()), tensor.sizes().data(),
                  tensor.strides().data(), static_cast<int>(tensor.element_size())};
  // A storage can be shrunk under its tensors, as FSDP does between uses of a parameter.
  const int64_t span = view.span_bytes(), stored = tensor.storage().nbytes();
  require(span == 0 || (data != nullptr && tensor.storage_offset() * view.element_size + span <= stored),
          "a tensor is larger than its storage");
  return view;
}

void gather(const Tensor& out, const Tensor& table, const Tensor& index, const Indexing& indexing,
            const CheckConfig& check) {
  const FlatTable flat(table, indexing, false);
  launch(plan(request_for(Action::kGather, flat.view, table, index, out, indexing, check)), out, check,
         [&] { return move_operands(table, index, indexing, check, true); });
  announce(check, out, {&table});
}

void scatter(const Tensor& table, const Tensor& source, const Tensor& index, ScatterAction action,
             const Indexing& indexing, const CheckConfig& check, const Scalar& alpha, bool is_in_place) {
  constexpr Action kActions[] = {Action::kAssign, Action::kSum, Action::kSum, Action::kProduct,
                                 Action::kMax,    Action::kMin, Action::kScan};
  const FlatTable flat(table, indexing, action != ScatterAction::kScan);
  Request request = request_for(kActions[static_cast<int>(action)], flat.view, table, index, source, indexing, check);
  request.scans_first = is_in_place;
  request.is_ordered = action == ScatterAction::kOrderedSum || at::globalContext().deterministicAlgorithms();
  Tensor factor;
  if (!is_one(alpha)) {
    factor = host_scalar(alpha, table.scalar_type());
    request.alpha = view_of(factor).data;
  }
  const auto operands = [&] { return move_operands(table, index, indexing, check, false); };
  launch(plan(request), table, check, operands, is_in_place);
  if (action != ScatterAction::kScan) announce(check, table, {&source});
}

void reduce_bags(const Tensor& out, const Tensor& table, const Tensor& ids, const Tensor& offsets, const Tensor& scales,
                 BagMode mode, int64_t skipped, const CheckConfig& check) {
  require_one_device(table, offsets);
  require_one_device(table, scales);
  require(!scales.defined() || scales.scalar_type() == table.scalar_type(), "the scales must have the table's dtype");
  Request request = request_for(Action::kGather, view_of(table), table, ids, out, kRows, check);
  request.action = mode == BagMode::kMax ? Action::kMax : Action::kSum;
  request.skipped = skipped;
  const View scale_view = scales.defined() ? view_of(scales) : View{};
  const auto operands = [&] {
    return json::array("Bag", json::Encoded{move_operands(table, ids, kRows, check, true)}, offsets.numel(),
                       out.sizes());
  };
  launch(plan_bags(request, index_view_of(offsets), scales.defined() ? &scale_view : nullptr, mode == BagMode::kMean),
         out, check, operands);
  announce(check, out, {&table, &scales});
}

void scan_values(const Tensor& values, const CheckConfig& check, const std::string& operands) {
  launch(plan_value_scan(view_of(values), dtype_of(values), finite_of(check)), values, check, [&] {
    if (!operands.empty()) return operands;
    return json::array("ValueScan", check.value_name, name_of(values.scalar_type()), values.sizes());
  });
}

void scan_indices(const Tensor& index, const Tensor& copy, const IndexRule& rule, std::optional<int64_t> dim,
                  const CheckConfig& check, const std::string& operands) {
  const View copy_view = copy.defined() ? view_of(copy, true) : View{};
  const bool reports = static_cast<bool>(check.index_name);
  launch(plan_index_scan(index_view_of(index), rule, reports, copy.defined() ? &copy_view : nullptr), index, check,
         [&] {
           if (!operands.empty()) return operands;
           return json::array("IndexScan", json::Encoded{index_layout(index, check)}, rule.low, rule.size, rule.wrap,
                              dim, rule.excuses_skipped ? std::optional(rule.skipped) : std::nullopt);
         });
}

bool is_known_to_be_finite(const Tensor& values) {
  return is_on_host(values) && !runtime::offends(plan_value_scan(view_of(values), dtype_of(values), Finite::kAll));
}

bool is_known_to_be_valid(const Tensor& index, const IndexRule& rule) {
  return is_on_host(index) && !runtime::offends(plan_index_scan(index_view_of(index), rule, true, nullptr));
}

}  // namespace kernels

std::string name_of(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

}  // namespace safeops::ops
