// Host code that turns tensor shapes into a Job, and regroups it for a kernel.
#pragma once

#include <string>

#include "core/export.h"
#include "core/job.h"

namespace safeops {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("safeops: ") + what);
}

// A tensor, without torch. Strides count elements.
struct View {
  char* data;
  int rank;
  const int64_t* sizes;
  const int64_t* strides;
  int element_size;

  // A dimension of size 1 may have any stride, even one that overflows as bytes.
  int64_t byte_stride(int dim) const { return sizes[dim] > 1 ? strides[dim] * element_size : 0; }
  // From the first byte to the last, gaps included.
  SAFEOPS_API int64_t span_bytes() const;
  int64_t numel() const;
  bool is_contiguous() const;
};

// The index has the shape of `dense`, as in gather and scatter.
inline constexpr int kByElement = -1;

struct Request {
  Action action;
  Dtype dtype;
  View table;
  View index;
  View dense;
  int64_t dim;
  // kByElement, or else the index picks whole slices, as in index_select and embedding: its shape
  // takes the place of `dim`, after this many leading dimensions that it shares with the table.
  int64_t batch_dims;
  int64_t skipped = -1;
  bool reports_indices = true;
  Finite finite = Finite::kAll;
  bool scans_first = false;
  bool is_ordered = false;
  const char* alpha = nullptr;  // one element in host memory
  bool wraps = false;           // negative indices count from the end
  bool is_signed = true;
  bool is_in_place = false;
  bool starts_afresh = false;
  Divisor divisor = Divisor::kNone;
  const View* real_table = nullptr;  // if `table` only stands for its memory: an overflow is placed in this
};

// Throws unless every access of the job stays inside the three tensors.
SAFEOPS_API Job plan(const Request& request);

// Checks the finiteness of one tensor.
SAFEOPS_API Job plan_value_scan(const View& values, Dtype dtype, Finite finite);
// Checks the range of one tensor. With `copy`, a contiguous int64 tensor of its shape, also writes
// each index there, resolved, or `rule.skipped` if it selects nothing.
SAFEOPS_API Job plan_index_scan(const View& indices, const IndexRule& rule, bool reports, const View* copy);
// `lookup` is a gather of rows whose `dense` is the output, one row a bag; its action is kSum, kMax or kMin.
SAFEOPS_API Job plan_bags(Request lookup, const View& offsets, const View* scales, bool is_mean);
// `counts` holds an int64 for each of the rows that `sums` falls into. A row whose count is 0 is not divided.
// `out` may be `sums`.
SAFEOPS_API Job plan_division(const View& out, const View& sums, Dtype dtype, bool is_signed, const View& counts,
                              Divisor divisor);
SAFEOPS_API Job plan_loss(const Loss& loss, Dtype dtype, int element_size);
// `item_bytes` is about what one item moves.
SAFEOPS_API Job plan_task(Task task, int64_t items, int item_bytes, bool checks);

// The length of the innermost run of positions that share an index; 1 if there is none.
int64_t row_width(const Problem& problem);
bool has_contiguous_rows(const Problem& problem);
// Whether rows split into aligned, contiguous units of this many bytes.
bool splits_into(const Problem& problem, int64_t unit_bytes);
// Makes each unit `elements` long, a divisor of row_width(problem).
Problem vectorize(const Problem& problem, int64_t elements);
// Makes each unit a whole row.
inline Problem as_rows(const Problem& problem) { return vectorize(problem, row_width(problem)); }
// Keeps steps [begin, end) of one axis.
Problem slice(const Problem& problem, int axis, int64_t begin, int64_t end);

// Numbers the places that units can go to, as densely as the strides allow, for sorting.
struct KeySpace {
  int64_t bytes_per_key;
  int64_t count;
};
KeySpace key_space(const Problem& problem);

}  // namespace safeops
