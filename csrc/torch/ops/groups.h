// Reductions over an index that is broadcast as in the torch-scatter package.
#pragma once

#include "torch/ops/update.h"

namespace safeops::ops {

// Wherever a method takes `out`, it may be undefined.
class Groups {
 public:
  Groups(const Tensor& src, const Tensor& index, int64_t dim, const Tensor& out, const std::optional<SymInt>& dim_size,
         const CheckConfig& check);

  // For the passes after the one that checks the arguments.
  Groups silent() const;

  Tensor sum(const Tensor& src, const Tensor& out = {}, ScatterAction action = ScatterAction::kSum) const;
  Tensor product(const Tensor& src, const Tensor& out) const;
  Tensor mean(const Tensor& src, const Tensor& out) const;
  Tensor counts() const;
  // The largest or smallest of each group and of `start`, with no gradient.
  Tensor limit(const Tensor& src, ScatterAction action, const Tensor& start = {}) const;
  // Each group's extreme, and where along `dim` it first is. The gradient goes there alone.
  std::tuple<Tensor, Tensor> extreme(const Tensor& src, ScatterAction action, const Tensor& out,
                                     bool wants_places = true) const;

  // Each element's value for its group, or 0 if its index is bad.
  Tensor spread(const Tensor& table) const;
  Tensor is_bad() const;

 private:
  Update update(const Tensor& src, ScatterAction action) const { return {index_, src, action, indexing_, check_}; }

  Tensor index_;          // expanded to the shape of `src`
  Tensor compact_index_;  // the same, before it was expanded
  Shape shape_;           // of a result
  Indexing indexing_;
  CheckConfig check_;
};

}  // namespace safeops::ops
