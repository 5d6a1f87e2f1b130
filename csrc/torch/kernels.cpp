// Gathers and scatters.
#include "torch/kernels.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>

#include "core/subscripts.h"
#include "torch/flat_table.h"

namespace safeops::ops::kernels {
namespace {

View dense_view_of(const Tensor& dense, const Tensor& table, bool is_written) {
  require_one_device(table, dense);
  require(dense.scalar_type() == table.scalar_type(), "the source and the destination must have the same dtype");
  return view_of(dense, is_written);
}

ArgExtremes args_in(const Tensor& args, const Tensor& table, const Tensor& source, const Indexing& indexing) {
  require_one_device(table, args);
  require(is_real_float(dtype_of(table)) && table.is_contiguous() && source.is_contiguous() &&
              indexing.is_by_element() && args.is_contiguous() && args.sizes() == table.sizes() &&
              args.scalar_type() == at::kLong,
          "positions need contiguous floats, and an int64 for each result");
  const int64_t length = source.size(indexing.dim);
  const int64_t step = c10::multiply_integers(source.sizes().slice(indexing.dim + 1)) * source.element_size();
  return {view_of(args, true).data, length, Divider::by(std::max<int64_t>(step, 1)),
          Divider::by(std::max<int64_t>(length, 1))};
}

}  // namespace

void gather(const Tensor& out, const Tensor& table, const Tensor& index, const Indexing& indexing,
            const CheckConfig& check) {
  const FlatTable flat(table, index, indexing, check, false);
  launch(plan(flat.request(Action::kGather, dense_view_of(out, table, true))), out, check,
         [&] { return flat.operands(true); });
  announce(check, out, {&table});
}

void spread(const Tensor& out, Spread::Formula formula, const Tensor& first, const Tensor& second, const Tensor& table,
            const Tensor& index, const Indexing& indexing, const CheckConfig& check) {
  require(Spread::takes(dtype_of(table)), "a formula needs bfloat16, float32 or float64");
  const auto operand = [&](const Tensor& tensor) {
    require(tensor.is_contiguous() && tensor.sizes() == out.sizes(),
            "the operands of a formula must be contiguous, and alike");
    return dense_view_of(tensor, table, tensor.is_same(out));
  };
  const CheckConfig silent = check.silent();
  const FlatTable flat(table, index, indexing, silent, false);
  Job job = plan(flat.request(Action::kGather, operand(out)));
  if (job.action != Action::kGather) return;  // the rows are empty
  job.action = Action::kSpread;
  job.spread = {formula, operand(first).data, operand(second.defined() ? second : first).data};
  launch_unchecked(std::move(job), out, check);
  announce(check, out, {&first, &second, &table});
}

void scatter(const Tensor& table, const Tensor& source, const Tensor& index, ScatterAction action,
             const Indexing& indexing, const CheckConfig& check, const ScatterOptions& options) {
  constexpr Action kActions[] = {Action::kAssign, Action::kSum, Action::kSum, Action::kProduct,
                                 Action::kMax,    Action::kMin, Action::kScan};
  const FlatTable flat(table, index, indexing, check, action != ScatterAction::kScan);
  Request request = flat.request(kActions[static_cast<int>(action)], dense_view_of(source, table, false));
  request.is_in_place = options.is_in_place;
  request.scans_first = options.is_in_place && !options.is_scanned;
  request.is_ordered = action == ScatterAction::kOrderedSum || at::globalContext().deterministicAlgorithms();
  request.starts_afresh = !options.include_self;
  request.divisor = options.divisor;
  Tensor factor;
  if (!is_one(options.alpha)) {
    factor = host_scalar(options.alpha, table.scalar_type());
    request.alpha = view_of(factor).data;
  }
  Job job = plan(request);
  if (options.args.defined()) job.args = args_in(options.args, table, source, indexing);
  launch(std::move(job), table, check, [&] { return flat.operands(false); }, options.is_in_place);
  if (action != ScatterAction::kScan) announce(check, table, {&source});
}

void fill(const Tensor& table, const Scalar& value, const Tensor& index, const Indexing& indexing,
          const CheckConfig& check, bool is_in_place) {
  const Tensor converted = host_scalar(value, table.scalar_type());
  const CheckConfig of_indices = check.named(check.index_name, {});
  const FlatTable flat(table, index, indexing, of_indices, true);
  const at::DimVector shape = indexing.dense_shape(table.sizes(), index.sizes()), strides(shape.size(), 0);
  const int size = static_cast<int>(table.element_size());
  Request request =
      flat.request(Action::kFill, {nullptr, static_cast<int>(shape.size()), shape.data(), strides.data(), size});
  request.scans_first = is_in_place;
  Job job = plan(request);
  job.constant = load_bits(view_of(converted).data, size);
  launch(std::move(job), table, of_indices, [&] { return flat.operands(false); }, is_in_place);
  announce(check, table, {});
}

void divide(const Tensor& out, const Tensor& sums, const Tensor& counts, Divisor divisor, const CheckConfig& check) {
  require_one_device(sums, counts);
  require(counts.scalar_type() == at::kLong && counts.dim() == sums.dim(),
          "counts must be int64, and have the rank of the sums");
  at::DimVector shape(sums.sizes());  // with one count for each row
  for (int64_t dim = sums.dim() - 1; dim >= 0 && counts.size(dim) == 1; --dim) shape[dim] = 1;
  const Tensor of_rows = counts.sizes() == shape ? counts.contiguous() : counts.expand(shape).contiguous();
  const View written = view_of(out, true);
  launch_unchecked(plan_division(written, dense_view_of(sums, out, false), dtype_of(sums), has_sign(sums),
                                 view_of(of_rows), divisor),
                   out, check);
  if (!out.is_same(sums)) announce(check, out, {&sums});
}

bool suits_one_launch(c10::ArrayRef<Subscript> parts, at::IntArrayRef shape) {
  const auto gaps = std::ranges::count_if(parts, [](const Subscript& part) { return !part.index.defined(); });
  return parts.size() <= kMostSubscripts && std::ssize(shape) + gaps <= Subscripts::kMostAxes &&
         c10::multiply_integers(shape) > 0;
}

Tensor flatten_subscripts(const Tensor& table, c10::ArrayRef<Subscript> parts, at::IntArrayRef broadcast_shape,
                          const Tensor& values, const Indexing& indexing, const CheckConfig& check) {
  require(suits_one_launch(parts, broadcast_shape), "too many subscripts for one launch");
  at::DimVector shape(broadcast_shape);
  for (const Subscript& part : parts) {
    if (!part.index.defined()) shape.push_back(table.size(part.dim));
  }
  const Tensor flat = empty(table, shape, at::kLong);
  const CheckConfig named = check.named("indices", check.value_name);
  Subscripts task{};
  task.items = task.count = flat.numel();
  task.flat = view_of(flat, true).data;
  task.reports = static_cast<bool>(named.index_name);
  task.part_count = static_cast<int>(parts.size());
  task.rank = std::max<int>(shape.size(), 1);
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const int64_t size = shape.end()[-1 - axis];
    task.axes[axis] = {size, Divider::by(std::max<int64_t>(size, 1)), {}};
  }
  const int gaps = static_cast<int>(shape.size() - broadcast_shape.size());
  const at::DimVector steps = indexing.counts_steps ? steps_of(table, indexing) : at::DimVector();
  int64_t weight = 1;
  for (int number = task.part_count - 1, gap = 0; number >= 0; --number) {
    const Tensor& index = parts[number].index;
    const int64_t size = table.size(parts[number].dim);
    task.parts[number] = {{}, {.size = size, .wrap = size}, indexing.counts_steps ? steps[number] : weight};
    weight *= size;
    if (!index.defined()) {
      task.axes[gap++].strides[number] = 1;
      continue;
    }
    require_one_device(table, index);
    require(at::is_expandable_to(index.sizes(), broadcast_shape), "the subscripts must broadcast");
    const View view = index_view_of(index);
    task.parts[number].index = array_of(view);
    for (int axis = 0; axis < view.rank; ++axis)
      task.axes[gaps + axis].strides[number] = view.byte_stride(view.rank - 1 - axis);
  }
  if (values.defined())
    task.values = plan_value_scan(dense_view_of(values, table, false), dtype_of(values), finite_of(check)).problem;

  Job job = plan_task(&task, task.items, 16 * task.part_count, task.reports || values.defined());
  job.scans_first = values.defined();
  launch(std::move(job), table, named, [&] {
    std::vector<std::string> scans;
    for (size_t number = 0; number < parts.size(); ++number) {
      const auto& [index, dim, name] = parts[number];
      scans.push_back(index.defined() ? index_scan_operands(name, index, task.parts[number].rule, dim) : "");
    }
    const std::string move = values.defined() ? move_operands(table.sizes(), table.scalar_type(),
                                                              index_layout({}, flat), indexing, check, false)
                                              : "";
    std::vector<json::Encoded> encoded;
    for (const std::string& scan : scans) encoded.push_back({scan});
    return json::array("Subscripted", encoded, shape, gaps, json::Encoded{move});
  });
  return flat;
}

}  // namespace safeops::ops::kernels
