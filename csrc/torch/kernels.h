// The kernels, on tensors with real memory. They trust no argument.
#pragma once

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops {

// The names are those in a traced graph.
enum class ScatterAction { kAssign, kSum, kOrderedSum, kProduct, kMax, kMin, kScan };
inline constexpr std::string_view kScatterActionNames[] = {"assign", "sum", "ordered_sum", "product", "max", "min"};
enum class BagMode { kSum, kMean, kMax };
inline constexpr std::string_view kBagModeNames[] = {"sum", "mean", "max"};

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

// kOrderedSum adds in float32 or wider, and the same in every run. `is_in_place` says that the table outlives a
// raised fault, and so must be left as it was.
void scatter(const Tensor& table, const Tensor& source, const Tensor& index, ScatterAction action,
             const Indexing& indexing, const CheckConfig& check, const Scalar& alpha = 1, bool is_in_place = false);

// `scales` may be undefined.
void reduce_bags(const Tensor& out, const Tensor& table, const Tensor& ids, const Tensor& offsets, const Tensor& scales,
                 BagMode mode, int64_t skipped, const CheckConfig& check);

// With `operands`, Python has an account of its own for a fault.
void scan_values(const Tensor& values, const CheckConfig& check, const std::string& operands = {});

// `copy`, if defined, gets each index, wrapped, or `rule.skipped` for a bad one.
void scan_indices(const Tensor& index, const Tensor& copy, const IndexRule& rule, std::optional<int64_t> dim,
                  const CheckConfig& check, const std::string& operands = {});

// Looks that need no wait and report nothing, which can save a clean call some work. On a GPU they are always false.
bool is_known_to_be_finite(const Tensor& values);
bool is_known_to_be_valid(const Tensor& index, const IndexRule& rule);

}  // namespace kernels

}  // namespace safeops::ops
