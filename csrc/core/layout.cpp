#include "core/layout.h"

#include <algorithm>
#include <numeric>

namespace safeops {
namespace {

void resize(Axis& axis, int64_t size) {
  axis.size = size;
  axis.divider = Divider::by(size);
}

// Adds the next axis outwards, merged into the last one if all three tensors allow it.
void append_axis(Problem& problem, int64_t size, const Offsets& stride) {
  if (size <= 1) return;
  require(size <= kMaxPositions / problem.units, "an op can walk at most 2^40 elements");
  problem.units *= size;
  if (problem.rank > 0) {
    Axis& last = problem.axes[problem.rank - 1];
    if (stride.index == last.stride.index * last.size && stride.table == last.stride.table * last.size &&
        stride.dense == last.stride.dense * last.size) {
      return resize(last, last.size * size);
    }
  }
  require(problem.rank < kMaxAxes, "an op can walk at most 25 dimensions that cannot be merged");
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
  std::stable_sort(order.axes, order.axes + order.rank, [](auto& a, auto& b) { return a.stride > b.stride; });
  return order;
}

}  // namespace

int64_t View::numel() const {
  if (std::find(sizes, sizes + rank, 0) != sizes + rank) return 0;
  return std::accumulate(sizes, sizes + rank, int64_t{1}, std::multiplies<>());
}

Job plan(const Request& request) {
  const View& table = request.table;
  require(request.dim >= 0 && request.dim < table.rank, "dim is out of range");
  const int dim = static_cast<int>(request.dim);

  Job job{request.action, request.dtype, request.scans_first, request.is_ordered, {}, {}};
  Problem& problem = job.problem;
  problem.index = {request.index.data, request.index.element_size == 8};
  problem.table = table.data;
  problem.dense = request.dense.data;
  problem.indexed_stride = table.byte_stride(dim);
  problem.element_size = table.element_size;
  problem.reads_table = request.action == Action::kGather;
  problem.rule = {table.sizes[dim], request.skipped};
  problem.reports_indices = request.reports_indices;
  problem.finite = finite_test(request.dtype, request.finite);
  problem.unit = {1, {0, 0, 0}};
  problem.units = 1;
  request.batch_dims == kByElement ? append_element_axes(problem, request) : append_slice_axes(problem, request);
  if (problem.rank == 0) problem.axes[problem.rank++] = {1, {0, 0, 0}, Divider::by(1)};

  if (request.index.numel() == 0) {
    problem.units = 0;
  } else if (request.dense.numel() == 0) {
    // Empty slices move nothing, but their indices can still be wrong. Empty axes count as 1.
    job.action = Action::kScan;
    problem.finite = {};
  }
  if (job.action == Action::kSum || job.action == Action::kProduct) {
    require(is_reducible(request.dtype), "this dtype can be moved, but not summed or multiplied");
    job.reduction = {job.action == Action::kProduct, request.alpha != nullptr, {0, 0}, order_of(table)};
    if (request.alpha) job.reduction.alpha = load_bits(request.alpha, table.element_size);
  }
  job.scans_first &= problem.checks_anything() && job.action != Action::kScan;
  return job;
}

int64_t row_width(const Problem& problem) {
  const Axis& inner = problem.axes[0];
  return inner.stride.index == 0 && inner.stride.table != 0 ? inner.size : 1;
}

bool has_contiguous_rows(const Problem& problem) {
  const Offsets& stride = problem.axes[0].stride;
  return row_width(problem) > 1 && stride.table == problem.element_size && stride.dense == problem.element_size;
}

bool splits_into(const Problem& problem, int64_t unit_bytes) {
  if (unit_bytes <= problem.element_size || !has_contiguous_rows(problem)) return false;
  uint64_t every_offset = reinterpret_cast<uintptr_t>(problem.table) | reinterpret_cast<uintptr_t>(problem.dense) |
                          problem.indexed_stride | problem.axes[0].size * problem.element_size;
  for (int axis = 1; axis < problem.rank; ++axis) {
    every_offset |= problem.axes[axis].stride.table | problem.axes[axis].stride.dense;
  }
  return every_offset % unit_bytes == 0;
}

Problem fold(const Problem& problem, int64_t elements) {
  Problem folded = problem;
  if (elements == 1) return folded;
  Axis& inner = folded.axes[0];
  folded.unit = {elements, inner.stride};
  folded.units /= elements;
  inner.stride = {0, inner.stride.table * elements, inner.stride.dense * elements};
  resize(inner, inner.size / elements);
  if (inner.size == 1 && folded.rank > 1) {
    --folded.rank;
    std::copy_n(problem.axes + 1, folded.rank, folded.axes);
  }
  return folded;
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
