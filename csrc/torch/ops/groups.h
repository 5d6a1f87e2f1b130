// Reductions over an index that is broadcast as in the torch-scatter package.
#pragma once

#include "torch/ops/update.h"

namespace safeops::ops {

// Wherever a method takes `out`, it may be undefined.
class Groups {
 public:
  Groups(const Tensor& src, const Tensor& index, int64_t dim, const Tensor& out, const std::optional<SymInt>& dim_size,
         const CheckConfig& check);

  // The same groups, for a pass that checks other things.
  Groups with(const CheckConfig& check) const;

  Tensor sum(const Tensor& src, const Tensor& out = {}, ScatterAction action = ScatterAction::kSum) const;
  Tensor product(const Tensor& src, const Tensor& out) const;
  Tensor mean(const Tensor& src, const Tensor& out) const;
  Tensor counts() const;
  // Each group's extreme, and where along `dim` it first is. The gradient goes there alone.
  std::tuple<Tensor, Tensor> extreme(const Tensor& src, ScatterAction action, const Tensor& out,
                                     bool wants_args = true) const;

  // The same, but only a group with no term at all counts as empty.
  std::tuple<Tensor, Tensor> extreme_of_segments(const Tensor& src, ScatterAction action, bool wants_args) const;

  // Each element of float32 or float64 less the mean of its group, or 0 if its index is bad; and those means.
  std::pair<Tensor, Tensor> centred(const Tensor& src, const Tensor& counts) const;
  Tensor softmax(const Tensor& src, std::optional<double> eps_of_log) const;
  Tensor logsumexp(const Tensor& src, double eps) const;

 private:
  Update update(const Tensor& src, ScatterAction action) const { return {index_, src, action, indexing_, check_}; }
  // The largest or smallest of each group and of `start`, with no gradient.
  Tensor limit(const Tensor& src, ScatterAction action, const Tensor& start = {}) const;
  std::tuple<Tensor, Tensor> extreme_in_one_pass(const Tensor& src, ScatterAction action, bool wants_args) const;
  std::tuple<Tensor, Tensor> extreme_in_steps(const Tensor& src, ScatterAction action, const Tensor& start,
                                              bool wants_args, Tensor is_unmoved = {}) const;

  Tensor index_;  // expanded to the shape of `src`
  Shape shape_;   // of a result
  Indexing indexing_;
  CheckConfig check_;
};

}  // namespace safeops::ops
