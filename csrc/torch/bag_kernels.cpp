#include "torch/bag_kernels.h"

#include "core/bags.h"
#include "torch/flat_table.h"

namespace safeops::ops::kernels {
namespace {

Job plan_reduction(Request lookup, const Tensor& out, const Tensor& args, int64_t no_place, const Tensor& offsets,
                   const View* scales, BagMode mode) {
  require_one_device(out, offsets);
  require_one_device(out, args);
  lookup.action = mode == BagMode::kMax ? Action::kMax : mode == BagMode::kMin ? Action::kMin : Action::kSum;
  Job job = plan_bags(lookup, index_view_of(offsets), scales, mode == BagMode::kMean);
  if (!args.defined()) return job;
  require(lookup.action != Action::kSum && args.is_contiguous() && args.sizes() == out.sizes() &&
              args.scalar_type() == at::kLong,
          "places need extremes, and an int64 for each");
  job.args = {view_of(args, true).data, no_place, {}, {}};
  return job;
}

void require_alike(const Tensor& table, const Tensor& other) {
  require_one_device(table, other);
  require(!other.defined() || other.scalar_type() == table.scalar_type(),
          "the tensors of a bag must have the table's dtype");
}

std::string segment_operands(const Tensor& indptr, int64_t length, const std::string& source, const std::string& out) {
  return json::array("Segments", indptr.sizes(), length, json::Encoded{source}, json::Encoded{out});
}

// `task` lacks its chunks and its result.
template <class Operands>
Tensor numbered(BagNumbers task, const Tensor& offsets, const CheckConfig& check, const Operands& operands) {
  require(offsets.dim() > 0, "the offsets need a dimension");
  const Tensor packed = offsets.contiguous();
  at::DimVector shape(offsets.sizes());
  task.bags.offsets = array_of(index_view_of(packed));
  task.bags.offset_count = std::exchange(shape.back(), task.bags.ids);
  const Tensor numbers = empty(offsets, shape, at::kLong);
  // A thread of a GPU takes a few ids, and one of a CPU enough to pay for its search.
  const int64_t chunk = is_on_host(offsets) ? 4096 : 4;
  task.chunks = ceil_div(std::max({task.bags.ids, task.bags.offset_count, int64_t{1}}), chunk);
  task.chunk_ids = ceil_div(task.bags.ids, task.chunks);
  task.chunk_offsets = ceil_div(task.bags.offset_count, task.chunks);
  task.items = task.chunks * c10::multiply_integers(offsets.sizes().slice(0, offsets.dim() - 1));
  task.numbers = view_of(numbers, true).data;
  launch(plan_task(&task, task.items, static_cast<int>(8 * (task.chunk_ids + task.chunk_offsets)), task.reports),
         offsets, check, operands);
  return numbers;
}

void require_shared_rows(const Tensor& table, const Tensor& ids, const Tensor& grad, const Tensor& numbers) {
  require_alike(table, grad);
  require_one_device(table, ids);
  require_one_device(table, numbers);
  require(is_real_float(dtype_of(table)) && table.dim() == 2 && grad.dim() == 2 && grad.size(1) == table.size(1) &&
              grad.is_contiguous(),
          "the gradient of bags must be a contiguous matrix as wide as the table");
  require(ids.dim() == 1 && ids.is_contiguous() && numbers.sizes() == ids.sizes() && numbers.is_contiguous() &&
              numbers.scalar_type() == at::kLong,
          "each id needs the number of its bag");
}

}  // namespace

void reduce_bags(const Tensor& out, const Tensor& args, const Tensor& table, const Tensor& ids, const Tensor& offsets,
                 const Tensor& scales, BagMode mode, int64_t skipped, const CheckConfig& check) {
  require_alike(table, out);
  require_alike(table, scales);
  const FlatTable flat(table, ids, kRows, check, false);
  Request lookup = flat.request(Action::kGather, view_of(out, true));
  lookup.skipped = skipped;
  const View scale_view = scales.defined() ? view_of(scales) : View{};
  launch(plan_reduction(lookup, out, args, -1, offsets, scales.defined() ? &scale_view : nullptr, mode), out, check,
         [&] { return json::array("Bag", json::Encoded{flat.operands(true)}, offsets.numel(), out.sizes()); });
  announce(check, out, {&table, &scales});
}

void reduce_segments(const Tensor& out, const Tensor& args, const Tensor& source, const Tensor& indptr, BagMode mode,
                     const CheckConfig& check) {
  require_alike(source, out);
  require(source.dim() > 0 && out.dim() == source.dim() && out.sizes().slice(1) == source.sizes().slice(1) &&
              indptr.dim() == 1 && out.size(0) == std::max<int64_t>(indptr.numel() - 1, 0),
          "each segment needs one row of the result");
  const int64_t length = source.size(0), one = 1;
  if (out.numel() == 0) return void(segment_numbers(indptr, length, check));
  const int64_t width = out.numel() / out.size(0);
  const auto matrix = [&](const Tensor& tensor) {
    return tensor.dim() == 2 || !tensor.defined() ? tensor : tensor.view({-1, width});
  };
  Tensor table = source.dim() == 2 ? source : source.reshape({length, width});
  if (table.stride(1) == 0 && width > 1) table = copy_of(table);  // the kernel goes along a row
  const Tensor results = matrix(out), offsets = indptr.contiguous();
  const Request lookup{.action = Action::kGather,
                       .dtype = dtype_of(table),
                       .table = view_of(table),
                       .index = {nullptr, 1, &length, &one, 1},
                       .dense = view_of(results, true),
                       .dim = 0,
                       .batch_dims = 0,
                       .reports_indices = static_cast<bool>(check.index_name),
                       .finite = finite_of(check)};
  Job job = plan_reduction(lookup, results, matrix(args), length, offsets, nullptr, mode);
  job.bags.may_start_late = true;
  launch(std::move(job), out, check, [&] {
    return segment_operands(indptr, length, value_scan_operands(check.value_name, source),
                            value_scan_operands({}, out));
  });
  announce(check, out, {&source});
}

Tensor bag_numbers(const Tensor& offsets, const Tensor& ids, bool include_last_offset, const IndexRule& rule,
                   const CheckConfig& check) {
  require_one_device(offsets, ids);
  require(offsets.dim() == 1, "the offsets must be a vector");
  const Tensor packed = ids.contiguous();
  BagNumbers task{};
  task.bags.ids = ids.numel();
  task.bags.count = offsets.numel() - include_last_offset;
  task.ids = array_of(index_view_of(packed));
  task.rule = rule;
  return numbered(task, offsets, check.silent(), [] { return std::string(); });
}

Tensor segment_numbers(const Tensor& indptr, int64_t length, const CheckConfig& check) {
  BagNumbers task{};
  task.bags.ids = length;
  task.bags.count = indptr.dim() > 0 ? indptr.size(-1) - 1 : 0;
  task.bags.may_start_late = true;
  task.reports = static_cast<bool>(check.index_name);
  return numbered(task, indptr, check, [&] { return segment_operands(indptr, length, {}, {}); });
}

void add_shared_rows(const Tensor& table, const Tensor& ids, const Tensor& grad, const Tensor& numbers,
                     const Tensor& scales, const CheckConfig& check) {
  require_shared_rows(table, ids, grad, numbers);
  require_alike(table, scales);
  require(!scales.defined() || (scales.is_contiguous() && scales.numel() == ids.numel()), "each id needs one scale");
  if (grad.numel() == 0) return;
  const FlatTable flat(table, ids, kRows, check, true);
  const int64_t sizes[] = {ids.numel(), grad.size(1)}, strides[] = {0, 1};
  const View rows = view_of(grad);
  Request request = flat.request(Action::kSum, {rows.data, 2, sizes, strides, rows.element_size});
  request.is_ordered = true;
  Job job = plan(request);
  job.problem.shared = {view_of(numbers).data, rows.byte_stride(0), scales.defined() ? view_of(scales).data : nullptr};
  launch(std::move(job), table, check, [&] {
    const std::string read =
        move_operands(grad.sizes(), grad.scalar_type(), index_layout({}, numbers), kRows, check, true);
    return json::array("BagGradient", json::Encoded{read}, json::Encoded{flat.operands(false)});
  });
  announce(check, table, {&grad, &scales});
}

Tensor dot_shared_rows(const Tensor& table, const Tensor& ids, const Tensor& grad, const Tensor& numbers,
                       const CheckConfig& check) {
  require_shared_rows(table, ids, grad, numbers);
  const Tensor dots = empty(table, ids.sizes());
  const View rows = view_of(table);
  const BagDots task{
      ids.numel(), dtype_of(table),     table.size(1),       array_of(index_view_of(ids)), view_of(numbers).data,
      rows.data,   rows.byte_stride(0), rows.byte_stride(1), view_of(grad).data,           view_of(dots, true).data};
  const int item_bytes = static_cast<int>(std::min<int64_t>(table.size(1) * rows.element_size + 16, INT32_MAX));
  launch_unchecked(plan_task(&task, task.items, item_bytes, false), table, check);
  announce(check, dots, {&table, &grad});
  return dots;
}

}  // namespace safeops::ops::kernels
