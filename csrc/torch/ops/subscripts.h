// The index tensors of `x[i, :, j]`, as one index that our kernels take.
#pragma once

#include "torch/ops/arguments.h"
#include "torch/registration.h"

namespace safeops::ops::subscripts {

inline bool is_mask(const Tensor& index) {
  return index.scalar_type() == at::kBool || index.scalar_type() == at::kByte;
}

// As a report has it: "indices[2]".
Text name_of_index(int64_t dim);

// As in stock, indices and a single value may be on the CPU.
Tensor beside(const CheckConfig& check, const Tensor& input, const Named& other, bool may_move = true);

// `x[i, :, j]` comes as the indices (i, j) and the slices 0b010, since TorchScript cannot trace a list that holds None.
// The result has an undefined tensor for each slice.
Indices validated(const CheckConfig& check, const Tensor& input, Indices indices, uint64_t slices);

// For take and put, which count through the whole of `input`.
Indexing flat_indexing(const CheckConfig& check, const Tensor& input, const Tensor& index);

struct OneIndex {
  Tensor index;
  Indexing indexing;
  CheckConfig check;  // what is left for the kernel
  bool has_scanned_values = false;
};

// `values` are about to be written in place. Where it saves a launch, they are scanned along with the indices, and
// the index counts steps through the memory of `input`.
OneIndex as_one_index(const Tensor& input, const Indices& indices, const CheckConfig& check, const Tensor& values = {});

}  // namespace safeops::ops::subscripts
