// The kernels, on tensors with real memory. They trust no argument.
#pragma once

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops {

// The names are those in a traced graph.
enum class ScatterAction { kAssign, kSum, kOrderedSum, kProduct, kMax, kMin, kScan };
inline constexpr std::string_view kScatterActionNames[] = {"assign", "sum", "ordered_sum", "product", "max", "min"};

inline bool is_sum(ScatterAction action) {
  return action == ScatterAction::kSum || action == ScatterAction::kOrderedSum;
}
inline bool is_linear(ScatterAction action) { return action == ScatterAction::kAssign || is_sum(action); }
inline bool is_one(const Scalar& alpha) { return !alpha.isSymbolic() && alpha.equal(1); }

// As Python prints it, less "torch.".
std::string name_of(at::ScalarType dtype);

namespace kernels {

inline int device_number(const Tensor& tensor) { return tensor.is_cuda() ? tensor.get_device() : runtime::kHostMemory; }
// A watch sets this. A derivative launches our kernels with no dispatcher op around them for it to see.
using WriteObserver = void (*)(const Text& op, const Tensor& written, at::TensorList read);
extern std::atomic<WriteObserver> write_observer;

Dtype dtype_of(const Tensor& tensor);
void require_dense(const Tensor& tensor);
// Refuses a tensor that is larger than its storage.
View view_of(const Tensor& tensor, bool is_written = false);

void gather(const Tensor& out, const Tensor& table, const Tensor& index, const Indexing& indexing,
            const CheckConfig& check);

// `out = formula(first, second, gathered)`. All three are contiguous, and `out` may be `first`. `second` may be
// undefined.
void spread(const Tensor& out, Spread::Formula formula, const Tensor& first, const Tensor& second, const Tensor& table,
            const Tensor& index, const Indexing& indexing, const CheckConfig& check);

struct ScatterOptions {
  Scalar alpha = 1;
  bool is_in_place = false;  // the table outlives a raised fault, and so must be left as it was
  bool is_scanned = false;   // an earlier launch of this call has looked for any fault that must stop the write
  bool include_self = true;
  Divisor divisor = Divisor::kNone;
  // For an extreme. It holds the length of the indexed dimension, and gets the position of each first term that wins.
  Tensor args{};
};

// kOrderedSum adds in float32 or wider, and the same in every run.
void scatter(const Tensor& table, const Tensor& source, const Tensor& index, ScatterAction action,
             const Indexing& indexing, const CheckConfig& check, const ScatterOptions& options = {});
void fill(const Tensor& table, const Scalar& value, const Tensor& index, const Indexing& indexing,
          const CheckConfig& check, bool is_in_place);
// By int64 counts that broadcast to the contiguous `sums`, which `out` may be.
void divide(const Tensor& out, const Tensor& sums, const Tensor& counts, Divisor divisor, const CheckConfig& check);

struct Subscript {
  Tensor index;  // undefined for a slice, which adds a dimension after those that the indices broadcast to
  int64_t dim;
  Text name;
};
bool suits_one_launch(c10::ArrayRef<Subscript> parts, at::IntArrayRef broadcast_shape);
// One index through the consecutive dimensions of `table` that the parts are for, or -1 where one is bad.
// With `values`, which `indexing` is about to write in place, this is also their scan.
Tensor flatten_subscripts(const Tensor& table, c10::ArrayRef<Subscript> parts, at::IntArrayRef broadcast_shape,
                          const Tensor& values, const Indexing& indexing, const CheckConfig& check);

// With `operands`, Python has an account of its own for a fault.
void scan_values(const Tensor& values, const CheckConfig& check, const std::string& operands = {});

// `copy`, if defined, gets each index, wrapped, or `rule.skipped` for a bad one.
void scan_indices(const Tensor& index, const Tensor& copy, const IndexRule& rule, std::optional<int64_t> dim,
                  const CheckConfig& check, const std::string& operands = {});

// Checks one value, unless all of `users`, a mask or int64 labels, are `unused`.
void scan_if_used(const Tensor& value, const Tensor& users, int64_t unused, const CheckConfig& check);
// Checks those results whose element of `given` is finite.
void scan_fresh_faults(const Tensor& results, const Tensor& given, const CheckConfig& check);

// Looks that need no wait and report nothing, which can save a clean call some work. On a GPU they are always false.
bool is_known_to_be_finite(const Tensor& values);
bool is_known_to_be_valid(const Tensor& index, const IndexRule& rule);

}  // namespace kernels

}  // namespace safeops::ops
