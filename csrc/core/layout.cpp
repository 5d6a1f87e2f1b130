#include "core/layout.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/loss.h"

namespace safeops {
namespace {

bool have_one_shape(const View& first, const View& second) {
  return std::equal(first.sizes, first.sizes + first.rank, second.sizes, second.sizes + second.rank);
}

void resize(Axis& axis, int64_t size) {
  axis.size = size;
  axis.divider = Divider::by(size);
}

// Adds the next axis outwards, merged into the last one if all three tensors allow it.
void append_axis(Problem& problem, int64_t size, const Offsets& stride) {
  if (size <= 1) return;
  require(size <= kMaxPositions / problem.units, "an op can visit at most 2^40 elements");
  problem.units *= size;
  if (problem.rank > 0) {
    Axis& last = problem.axes[problem.rank - 1];
    if (stride.index == last.stride.index * last.size && stride.table == last.stride.table * last.size &&
        stride.dense == last.stride.dense * last.size) {
      return resize(last, last.size * size);
    }
  }
  require(problem.rank < kMaxAxes, "an op can visit at most 25 dimensions that cannot be merged");
  problem.axes[problem.rank++] = {size, stride, Divider::by(size)};
}

void append_element_axes(Problem& problem, const Request& request) {
  const View &table = request.table, &index = request.index, &dense = request.dense;
  require(index.rank == table.rank && dense.rank == table.rank, "the three tensors must have the same rank");
  for (int dim = table.rank - 1; dim >= 0; --dim) {
    const int64_t size = index.sizes[dim];
    require(dense.sizes[dim] == size, "the index must have the shape of the values");
    require(dim == request.dim || size <= table.sizes[dim], "the index is larger than the indexed tensor");
    const int64_t table_stride = dim == request.dim ? 0 : table.byte_stride(dim);
    append_axis(problem, size, {index.byte_stride(dim), table_stride, dense.byte_stride(dim)});
  }
}

void append_slice_axes(Problem& problem, const Request& request) {
  const View &table = request.table, &index = request.index, &dense = request.dense;
  const int indexed = static_cast<int>(request.dim);
  require(request.batch_dims >= 0 && request.batch_dims <= std::min(indexed, index.rank), "batch_dims is out of range");
  const int batch_dims = static_cast<int>(request.batch_dims);
  const int own_dims = index.rank - batch_dims;
  require(dense.rank == table.rank - 1 + own_dims, "the values have the wrong rank");
  for (int dim = dense.rank - 1; dim >= 0; --dim) {
    const bool is_own = dim >= indexed && dim < indexed + own_dims;
    const int table_dim = is_own ? -1 : dim < indexed ? dim : dim - own_dims + 1;
    const int index_dim = is_own ? dim - indexed + batch_dims : dim < batch_dims ? dim : -1;
    const int64_t size = dense.sizes[dim];
    require((table_dim < 0 || table.sizes[table_dim] == size) && (index_dim < 0 || index.sizes[index_dim] == size),
            "the values have the wrong shape");
    append_axis(problem, size,
                {index_dim < 0 ? 0 : index.byte_stride(index_dim), table_dim < 0 ? 0 : table.byte_stride(table_dim),
                 dense.byte_stride(dim)});
  }
}

TableOrder order_of(const View& table) {
  require(table.numel() <= kMaxPositions, "a destination can have at most 2^40 elements");
  TableOrder order{};
  int64_t weight = 1, next_stride = -1;
  for (int dim = table.rank - 1; dim >= 0; weight *= table.sizes[dim--]) {
    const int64_t stride = table.byte_stride(dim);
    if (table.sizes[dim] <= 1 || stride == 0) continue;
    if (stride != next_stride) {
      require(order.rank < kMaxAxes, "a destination can have at most 25 dimensions that cannot be merged");
      order.axes[order.rank++] = {stride, weight, Divider::by(stride)};
    }
    next_stride = stride * table.sizes[dim];
  }
  if (order.rank > 1) {  // it allocates, even for one
    std::stable_sort(order.axes, order.axes + order.rank, [](auto& a, auto& b) { return a.stride > b.stride; });
  }
  return order;
}

Job empty_job(Action action, Dtype dtype, int element_size) {
  Job job{};
  job.action = action;
  job.dtype = dtype;
  job.problem.element_size = element_size;
  job.problem.unit = {1, {0, 0, 0}};
  job.problem.units = 1;
  return job;
}

void finish_axes(Problem& problem, bool is_empty) {
  if (problem.rank == 0) problem.axes[problem.rank++] = {1, {0, 0, 0}, Divider::by(1)};
  if (is_empty) problem.units = 0;
}

// Visits one tensor in the order of its memory. `offsets(stride, weight)` gives each axis' strides.
template <class MakeOffsets>
void append_memory_order(Problem& problem, const View& view, const MakeOffsets& offsets) {
  const bool is_empty = view.numel() == 0;
  problem.is_reordered = true;
  problem.table = problem.dense = view.data;
  if (!is_empty && view.is_contiguous()) {
    append_axis(problem, view.numel(), offsets(view.element_size, 1));
    return finish_axes(problem, false);
  }
  std::vector<int> dims(view.rank);
  std::vector<int64_t> weights(view.rank);
  int64_t weight = 1;
  for (int dim = view.rank - 1; dim >= 0 && !is_empty; weight *= view.sizes[dim--]) weights[dim] = weight;
  std::iota(dims.rbegin(), dims.rend(), 0);
  // As unsigned, less one, so that expanded dimensions go outermost.
  const auto order = [&](int dim) { return static_cast<uint64_t>(view.strides[dim]) - 1; };
  std::stable_sort(dims.begin(), dims.end(), [&](int a, int b) { return order(a) < order(b); });
  for (const int dim : dims) append_axis(problem, view.sizes[dim], offsets(view.byte_stride(dim), weights[dim]));
  finish_axes(problem, is_empty);
}

}  // namespace

bool View::is_contiguous() const {
  int64_t expected = 1;
  for (int dim = rank - 1; dim >= 0; expected *= sizes[dim--]) {
    if (sizes[dim] != 1 && strides[dim] != expected) return numel() == 0;
  }
  return true;
}

int64_t View::numel() const {
  if (std::find(sizes, sizes + rank, 0) != sizes + rank) return 0;
  return std::accumulate(sizes, sizes + rank, int64_t{1}, std::multiplies<>());
}

int64_t View::span_bytes() const {
  // No storage bounds the strides of an empty tensor, and yet they enter offsets.
  constexpr int64_t kMostElements = int64_t{1} << 56;
  int64_t last = 0, reach = 0;
  for (int dim = 0; dim < rank; ++dim) {
    if (sizes[dim] <= 1) continue;
    const bool overflows = __builtin_mul_overflow(sizes[dim] - 1, strides[dim], &reach);
    require(!overflows && reach < kMostElements - last, "the strides of a tensor can span at most 2^56 elements");
    last += reach;
  }
  return numel() == 0 ? 0 : (last + 1) * element_size;
}

Job plan(const Request& request) {
  const View& table = request.table;
  require(request.dim >= 0 && request.dim < table.rank, "dim is out of range");
  const int dim = static_cast<int>(request.dim);

  Job job = empty_job(request.action, request.dtype, table.element_size);
  job.is_ordered = request.is_ordered;
  Problem& problem = job.problem;
  problem.index = {request.index.data, request.index.element_size == 8};
  problem.table = table.data;
  problem.dense = request.dense.data;
  problem.indexed_stride = table.byte_stride(dim);
  problem.reads_table = request.action == Action::kGather;
  problem.rule = {table.sizes[dim], request.skipped, false, request.wraps ? table.sizes[dim] : 0};
  problem.reports_indices = request.reports_indices;
  problem.finite = finite_test(request.dtype, request.finite);
  request.batch_dims == kByElement ? append_element_axes(problem, request) : append_slice_axes(problem, request);
  finish_axes(problem, request.index.numel() == 0);

  if (problem.units > 0 && request.dense.numel() == 0) {
    // Empty slices move nothing, but their indices can still be wrong. Empty axes count as 1.
    job.action = Action::kScan;
    problem.finite = {};
  }
  if (reduces(job.action)) {
    require(is_reducible(request.dtype), "this dtype can be moved, but not summed or multiplied");
    require((job.action != Action::kMax && job.action != Action::kMin) || is_ordered(request.dtype),
            "this dtype has no order");
    require(request.divisor == Divisor::kNone || request.dtype != Dtype::kBool, "booleans have no mean");
    job.reduction = {job.action,
                     request.is_signed,
                     request.alpha != nullptr,
                     {0, 0},
                     order_of(request.real_table ? *request.real_table : table)};
    job.starts_afresh = request.starts_afresh;
    job.divisor = request.divisor;
    if (request.alpha) job.reduction.alpha = load_bits(request.alpha, table.element_size);
  }
  job.is_in_place = request.is_in_place || request.scans_first;
  job.scans_first = request.scans_first && problem.checks_anything() && job.action != Action::kScan;
  return job;
}

Job plan_value_scan(const View& values, Dtype dtype, Finite finite) {
  Job job = empty_job(Action::kScan, dtype, values.element_size);
  job.problem.rule = {1};
  job.problem.finite = finite_test(dtype, finite);
  append_memory_order(job.problem, values, [](int64_t stride, int64_t weight) { return Offsets{0, weight, stride}; });
  if (!job.problem.finite.enabled()) job.problem.units = 0;
  return job;
}

Job plan_index_scan(const View& indices, const IndexRule& rule, bool reports, const View* copy) {
  require(rule.size >= 0, "a range cannot have a negative size");
  require(!copy || (copy->element_size == 8 && copy->is_contiguous() && have_one_shape(*copy, indices)),
          "the copy must be contiguous, with an int64 for each index");
  Job job = empty_job(copy ? Action::kSanitize : Action::kScan, Dtype::kInt64, copy ? 8 : indices.element_size);
  job.problem.index = {indices.data, indices.element_size == 8};
  job.problem.rule = rule;
  job.problem.reports_indices = reports;
  append_memory_order(job.problem, indices,
                      [&](int64_t stride, int64_t weight) { return Offsets{stride, weight, copy ? 8 * weight : 0}; });
  if (copy) job.problem.dense = copy->data;
  return job;
}

Job plan_bags(Request lookup, const View& offsets, const View* scales, bool is_mean) {
  const View out = lookup.dense, ids = lookup.index;
  const Action reduction = lookup.action;
  require(reduces(reduction) && reduction != Action::kProduct, "a bag is a sum or an extreme");
  require(is_real_float(lookup.dtype), "bags need a real floating-point table");
  require(out.rank == 2 && out.is_contiguous() && out.sizes[1] > 0,
          "the output must be a contiguous matrix, with columns");
  require(offsets.rank == 1 && offsets.is_contiguous(), "the offsets must be a contiguous vector");
  require(offsets.numel() == out.sizes[0] || offsets.numel() == out.sizes[0] + 1,
          "there must be one offset for each bag, or one more");
  require(!scales || (scales->is_contiguous() && have_one_shape(*scales, ids)), "each id needs one scale");

  // Planned as a gather of every id into one row, which gives the checks their positions.
  std::vector<int64_t> sizes(ids.sizes, ids.sizes + ids.rank), strides(ids.rank);
  sizes.push_back(out.sizes[1]);
  strides.push_back(1);
  lookup.action = Action::kGather;
  lookup.dense = {out.data, ids.rank + 1, sizes.data(), strides.data(), out.element_size};
  lookup.dim = lookup.batch_dims = 0;
  Job job = plan(lookup);
  require(row_width(job.problem) == out.sizes[1], "the table's columns must not be expanded");
  job.action = Action::kBag;
  job.reduction.action = reduction;
  job.bags = {{offsets.data, offsets.element_size == 8}, offsets.numel(), out.sizes[0], ids.numel(),
              scales ? scales->data : nullptr,           is_mean};
  return job;
}

Job plan_division(const View& out, const View& sums, Dtype dtype, bool is_signed, const View& counts, Divisor divisor) {
  require(is_reducible(dtype) && dtype != Dtype::kBool, "this dtype has no mean");
  Job job = empty_job(Action::kDivide, dtype, sums.element_size);
  const int64_t rows = job.problem.units = sums.numel() > 0 ? counts.numel() : 0;
  if (rows == 0) return job;
  require(sums.is_contiguous() && counts.is_contiguous() && counts.element_size == 8 && sums.numel() % rows == 0,
          "each row of a contiguous tensor needs one int64 count");
  require(out.is_contiguous() && have_one_shape(out, sums), "the quotients must be laid out as the sums are");
  job.problem.table = out.data;
  job.problem.dense = sums.data;
  job.problem.index = {counts.data, true};
  job.problem.unit = {sums.numel() / rows, {0, sums.element_size, 0}};
  job.reduction.is_signed = is_signed;
  job.divisor = divisor;
  return job;
}

Job plan_loss(const Loss& loss, Dtype dtype, int element_size) {
  require(is_real_float(dtype) && loss.count <= kMaxPositions, "a loss needs real floats, and at most 2^40 labels");
  Job job = empty_job(Action::kLoss, dtype, element_size);
  job.loss = &loss;
  Problem& problem = job.problem;
  problem.units = loss.count;
  problem.rule = loss.rule;
  problem.reports_indices = loss.reports;
  problem.finite = loss.finite;
  return job;
}

Job plan_task(Task task, int64_t items, int item_bytes, bool checks) {
  require(items <= kMaxPositions, "an op can visit at most 2^40 elements");
  Job job = empty_job(Action::kTask, Dtype::kOpaque, item_bytes);
  job.task = task;
  job.problem.units = items;
  job.problem.reports_indices = checks;
  return job;
}

int64_t row_width(const Problem& problem) {
  const Axis& inner = problem.axes[0];
  return inner.stride.index == 0 && inner.stride.table != 0 ? inner.size : 1;
}

bool has_contiguous_rows(const Problem& problem) {
  const Offsets& stride = problem.axes[0].stride;
  return row_width(problem) > 1 && stride.dense == problem.element_size &&
         (problem.is_reordered || stride.table == problem.element_size);
}

bool splits_into(const Problem& problem, int64_t unit_bytes) {
  if (unit_bytes <= problem.element_size || !has_contiguous_rows(problem)) return false;
  uint64_t every_offset = reinterpret_cast<uintptr_t>(problem.table) | reinterpret_cast<uintptr_t>(problem.dense) |
                          problem.indexed_stride | problem.axes[0].size * problem.element_size;
  for (int axis = 1; axis < problem.rank; ++axis) {
    every_offset |= (problem.is_reordered ? 0 : problem.axes[axis].stride.table) | problem.axes[axis].stride.dense;
  }
  return every_offset % unit_bytes == 0;
}

Problem vectorize(const Problem& problem, int64_t elements) {
  Problem vectorized = problem;
  if (elements == 1) return vectorized;
  Axis& inner = vectorized.axes[0];
  vectorized.unit = {elements, inner.stride};
  vectorized.units /= elements;
  inner.stride = {0, inner.stride.table * elements, inner.stride.dense * elements};
  resize(inner, inner.size / elements);
  if (inner.size == 1 && vectorized.rank > 1) {
    --vectorized.rank;
    std::copy_n(problem.axes + 1, vectorized.rank, vectorized.axes);
  }
  return vectorized;
}

Problem slice(const Problem& problem, int axis, int64_t begin, int64_t end) {
  Problem part = problem;
  const Axis& whole = problem.axes[axis];
  part.index.data += begin * whole.stride.index;
  part.table += begin * whole.stride.table;
  part.dense += begin * whole.stride.dense;
  part.units = problem.units / whole.size * (end - begin);
  resize(part.axes[axis], end - begin);
  return part;
}

KeySpace key_space(const Problem& problem) {
  int64_t step = problem.indexed_stride;
  int64_t last = std::max<int64_t>(problem.rule.size - 1, 0) * problem.indexed_stride;
  for (int axis = 0; axis < problem.rank; ++axis) {
    step = std::gcd(step, problem.axes[axis].stride.table);
    last += (problem.axes[axis].size - 1) * problem.axes[axis].stride.table;
  }
  step = std::max<int64_t>(step, 1);
  return {step, last / step + 1};
}

}  // namespace safeops
