#include "torch/flat_table.h"

#include <numeric>

#include "core/subscripts.h"

namespace safeops::ops::kernels {
namespace {

// A table that is only read is copied unless it is this many times the size of its index.
constexpr int64_t kLeastElementsPerIndexToStep = 4;

// The dimensions that the index counts through.
struct Span {
  at::IntArrayRef sizes, strides;
};

Span span_of(const Tensor& table, const Indexing& indexing) {
  return {table.sizes().slice(indexing.dim, indexing.span), table.strides().slice(indexing.dim, indexing.span)};
}

int64_t common_stride(const Span& span) {
  int64_t stride = 0;
  for (size_t dim = 0; dim < span.sizes.size(); ++dim)
    stride = std::gcd(stride, span.sizes[dim] > 1 ? span.strides[dim] : 0);
  return stride;
}

// The one stride that steps through all of these dimensions, if there is one.
std::optional<int64_t> merged_stride(at::IntArrayRef sizes, at::IntArrayRef strides) {
  int64_t stride = 0, count = 1;
  for (int64_t dim = std::ssize(sizes) - 1; dim >= 0; count *= sizes[dim--]) {
    if (sizes[dim] == 1) continue;
    if (count == 1) stride = strides[dim];
    if (strides[dim] != stride * count) return std::nullopt;
  }
  return stride;
}

// Whether an element's place can be told from its address, which is what a report will have.
bool are_nested(at::IntArrayRef sizes, at::IntArrayRef strides) {
  c10::SmallVector<std::pair<int64_t, int64_t>, 5> axes;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && strides[dim] > 0) axes.emplace_back(strides[dim], sizes[dim]);
  }
  std::sort(axes.begin(), axes.end());
  int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return false;
    reach += stride * (size - 1);
  }
  return true;
}

}  // namespace

at::DimVector steps_of(const Tensor& table, const Indexing& indexing) {
  const Span span = span_of(table, indexing);
  const int64_t stride = common_stride(span);
  at::DimVector steps;
  for (int64_t dim = 0; dim < indexing.span; ++dim)
    steps.push_back(span.sizes[dim] > 1 ? span.strides[dim] / stride : 0);
  return steps;
}

bool needs_steps(const Tensor& table, const Indexing& indexing) {
  const auto [sizes, strides] = span_of(table, indexing);
  return table.numel() > 0 && !merged_stride(sizes, strides);
}

FlatTable::FlatTable(const Tensor& table, const Tensor& index, const Indexing& indexing, const CheckConfig& check,
                     bool is_written)
    : table_(table), index_(index), indexing_(indexing), check_(check) {
  indexing.require_within(table.dim());
  require_one_device(table, index);
  whole_ = view_ = view_of(table, is_written);
  if (indexing.span == 1) return;
  const auto [sizes, strides] = span_of(table, indexing);
  const int64_t size = c10::multiply_integers(sizes);
  if (const auto stride = table.numel() == 0 ? 1 : merged_stride(sizes, strides)) {
    replace_span(size, *stride);
  } else if (is_written || (size / kLeastElementsPerIndexToStep > index.numel() && are_nested(sizes, strides))) {
    step_through_memory();
  } else {
    copy_ = table.flatten(indexing.dim, indexing.dim + indexing.span - 1);
    view_ = view_of(copy_);
  }
}

void FlatTable::replace_span(int64_t size, int64_t stride) {
  for (int64_t dim = 0; dim < table_.dim(); dim += dim == indexing_.dim ? indexing_.span : 1) {
    sizes_.push_back(dim == indexing_.dim ? size : table_.size(dim));
    strides_.push_back(dim == indexing_.dim ? stride : table_.stride(dim));
  }
  view_ = {view_.data, static_cast<int>(sizes_.size()), sizes_.data(), strides_.data(), view_.element_size};
}

void FlatTable::step_through_memory() {
  steps_ = steps_of(table_, indexing_);
  int64_t last_step = 0;
  for (int64_t dim = 0; dim < indexing_.span; ++dim) last_step += (table_.size(indexing_.dim + dim) - 1) * steps_[dim];
  replace_span(last_step + 1, common_stride(span_of(table_, indexing_)));
  stepping_index_ = indexing_.counts_steps ? index_ : index_in_steps();
}

Tensor FlatTable::index_in_steps() const {
  const at::IntArrayRef sizes = span_of(table_, indexing_).sizes;
  Subscripts task{};
  const int64_t size = c10::multiply_integers(sizes);
  for (int64_t dim = 0, weight = size; dim < indexing_.span; ++dim) {
    weight /= sizes[dim];
    if (sizes[dim] == 1) continue;
    require(task.steps.rank < kMaxAxes, "an op can visit at most 25 dimensions that cannot be merged");
    task.steps.axes[task.steps.rank++] = {weight, steps_[dim], Divider::by(weight)};
  }

  const Tensor index = index_.contiguous(), in_steps = empty(index, index.sizes(), at::kLong);
  const IndexRule rule{.size = size, .wrap = indexing_.wraps ? size : 0};
  task.items = task.count = index.numel();
  task.part_count = task.rank = 1;
  task.parts[0] = {array_of(index_view_of(index)), rule, 1};
  task.axes[0].strides[0] = index.element_size();
  task.reports = static_cast<bool>(check_.index_name);
  task.flat = view_of(in_steps, true).data;
  launch(plan_task(&task, task.items, 32, task.reports), index, check_,
         [&] { return index_scan_operands(check_.index_name, index_, rule, indexing_.dim); });
  return in_steps;
}

Request FlatTable::request(Action action, const View& dense) const {
  return {.action = action,
          .dtype = dtype_of(table_),
          .table = view_,
          .index = index_view_of(steps_.empty() ? index_ : stepping_index_),
          .dense = dense,
          .dim = indexing_.dim,
          .batch_dims = indexing_.batch_dims,
          .skipped = indexing_.skipped,
          .reports_indices = static_cast<bool>(index_name()),
          .finite = finite_of(check_),
          .wraps = indexing_.wraps && steps_.empty(),
          .is_signed = has_sign(table_),
          .real_table = steps_.empty() ? nullptr : &whole_};
}

std::string FlatTable::operands(bool reads_table) const {
  return move_operands(table_.sizes(), table_.scalar_type(), index_layout(index_name(), index_), indexing_, check_,
                       reads_table, steps_);
}

}  // namespace safeops::ops::kernels
