// How an index addresses a tensor, in the terms of Note [One problem for every op].
#pragma once

#include <ATen/core/Tensor.h>

#include "core/layout.h"

namespace safeops::ops {

using at::Tensor;
using c10::Scalar;
using c10::SymInt;
// Sizes are symbolic while a compiler traces.
using Shape = c10::SymDimVector;
using ShapeRef = c10::SymIntArrayRef;

// How an op got each axis of a tensor from the one that its caller passed. A report undoes that.
// Strings of these are aligned with the last axis, so vmap does not shift them.
inline constexpr char kOwnAxis = '.', kAddedAxis = '+', kBroadcastAxis = '1';
// Added too, by a fill. A report counts its one number once, however often that is written.
inline constexpr char kFilledAxis = '=';

struct Indexing {
  int64_t dim = 0;
  // kByElement, as in gather. Or else the index picks whole slices, as in index_select, and has
  // this many leading dimensions in common with the table: vmap adds them.
  int64_t batch_dims = kByElement;
  int64_t skipped = -1;  // an index that moves nothing
  std::string index_axes{};
  std::string table_axes{};
  std::string dense_axes{};
  bool wraps = false;  // negative indices count from the end
  int64_t span = 1;    // by slice only: the index counts through this many dimensions, as if they were flattened
  // The index has been checked, and counts steps through one table's memory. It serves only to write that table.
  bool counts_steps = false;

  bool is_by_element() const { return batch_dims == kByElement; }

  void require_within(size_t rank) const {
    require(dim >= 0 && span >= 1 && span <= static_cast<int64_t>(rank) - dim, "dim is out of range");
  }

  template <class Size>
  c10::SmallVector<Size, 5> dense_shape(c10::ArrayRef<Size> table, c10::ArrayRef<Size> index) const {
    if (is_by_element()) return {index.begin(), index.end()};
    require_within(table.size());
    require(batch_dims >= 0 && batch_dims <= static_cast<int64_t>(index.size()), "batch_dims is out of range");
    c10::SmallVector<Size, 5> shape;
    for (const auto part : {table.slice(0, dim), index.slice(batch_dims), table.slice(dim + span)}) {
      for (const Size& size : part) shape.push_back(size);
    }
    return shape;
  }
};

inline const Indexing kRows{.batch_dims = 0};

inline Shape shape_of(const Tensor& tensor) { return Shape(tensor.sym_sizes()); }
inline bool is_empty(const Tensor& tensor) { return TORCH_GUARD_OR_FALSE(tensor.sym_numel().sym_eq(0)); }

// A tensor with no dimensions counts as one element long.
inline int64_t rank_of(const Tensor& tensor) { return std::max<int64_t>(tensor.dim(), 1); }
inline SymInt size_of(const Tensor& tensor, int64_t dim) { return tensor.dim() ? tensor.sym_size(dim) : 1; }
inline Tensor at_least_1d(const Tensor& tensor) { return tensor.dim() ? tensor : tensor.unsqueeze(0); }
inline std::string axes_at_least_1d(const Tensor& tensor) { return std::string(tensor.dim() == 0, kAddedAxis); }

inline Tensor broadcast(const Tensor& tensor, ShapeRef shape) {
  const auto is_same = [](const SymInt& own, const SymInt& wanted) { return TORCH_GUARD_OR_FALSE(own.sym_eq(wanted)); };
  const ShapeRef sizes = tensor.sym_sizes();
  return std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end(), is_same) ? tensor
                                                                                     : tensor.expand_symint(shape);
}

inline std::string broadcast_axes(const Tensor& tensor, ShapeRef shape) {
  std::string axes(shape.size() - tensor.dim(), kAddedAxis);
  for (const SymInt& size : tensor.sym_sizes()) {
    axes += TORCH_GUARD_OR_FALSE(size.sym_eq(shape[axes.size()])) ? kOwnAxis : kBroadcastAxis;
  }
  return axes;
}

// Where an index is not in [0, size).
inline Tensor is_outside(const Tensor& index, const SymInt& size) {
  const Tensor wide = index.to(at::kLong);  // beside int32, a size of 2^31 or more would wrap
  return wide.lt(0).logical_or(wide.ge(size));
}

}  // namespace safeops::ops
