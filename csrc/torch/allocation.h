// Fresh tensors. Stock's factories, fills and copies cost more to set up than a small call takes in all.
#pragma once

#include "torch/indexing.h"

namespace safeops::ops {

// Whether the host may read and write it at once.
bool is_on_host(const Tensor& tensor);

// For kernels: contiguous, with the dtype and device of `like`, which has real memory.
Tensor empty(const Tensor& like, at::IntArrayRef shape, std::optional<at::ScalarType> dtype = {});
Tensor zeros(const Tensor& like, at::IntArrayRef shape, std::optional<at::ScalarType> dtype = {});
Tensor full(const Tensor& like, at::IntArrayRef shape, const Scalar& value, std::optional<at::ScalarType> dtype = {});
Tensor copy_of(const Tensor& tensor);
// Copies, and returns true, only if both are small and contiguous in host memory, and alike. They must not overlap.
bool copy_if_small(const Tensor& destination, const Tensor& source);

// As `to`, for any tensor. Where nothing tracks it, the result has huge pages, which save most of the time.
Tensor converted(const Tensor& tensor, at::ScalarType dtype);
Tensor at_least_float32(const Tensor& tensor);

// These convert as stock does, and so refuse a value that overflows the dtype.
Tensor host_scalar(const Scalar& value, at::ScalarType dtype);
// One value, expanded to `shape`. `like` may be traced.
Tensor constant(const Scalar& value, ShapeRef shape, const Tensor& like, std::optional<at::ScalarType> dtype = {});

// The first `length` steps of one dimension, for a kernel to read at once: autograd must never save it.
Tensor narrowed_for_reading(const Tensor& tensor, int64_t dim, int64_t length);

}  // namespace safeops::ops
