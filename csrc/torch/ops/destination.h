// Rules for the tensors that an op writes: `out=`, and the first argument of an in-place form.
#pragma once

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops {

// The first tensor is the destination. If false, the op computes out of place and lets `write_back` apply torch's
// rules for the write.
bool is_writable_by_kernel(at::TensorList tensors);

// Refuses the overlaps that stock does: those that the strides make certain.
//
// Returns whether an input may overlap all the same. A kernel must not be given both: it would
// overwrite the offenders that it has yet to count.
bool refuse_overlap(const CheckConfig& check, const Tensor& destination, at::TensorList inputs);

// Validates and resizes `out`, which takes the dtype of `like`. Returns what `refuse_overlap` does.
bool prepare_out(const CheckConfig& check, const Tensor& out, ShapeRef shape, const Tensor& like,
                 at::TensorList unshared);

// `destination.copy_(result)` for a fresh result, unless the call has a fault to raise.
Tensor write_back(const Tensor& destination, const Tensor& result);

// The in-place form of an op that computed its result out of place.
Tensor overwrite(const CheckConfig& check, const Tensor& destination, const Tensor& result, at::TensorList unshared);

// `tensor`, copied if it shares the destination's storage. What was expanded stays so.
Tensor apart_from(const Tensor& destination, const Tensor& tensor);

// at::where for two tensors of one dtype. That of torch 2.11 lacks the wide unsigned ones, so they go as signed.
Tensor where_any_dtype(const Tensor& mask, const Tensor& chosen, const Tensor& other);

}  // namespace safeops::ops
