// The kernels of bags and of segments, which are bags of consecutive rows. They trust no argument.
#pragma once

#include "torch/kernels.h"

namespace safeops::ops {

// The names are those in a traced graph.
enum class BagMode { kSum, kMean, kMax, kMin };
inline constexpr std::string_view kBagModeNames[] = {"sum", "mean", "max", "min"};

namespace kernels {

// `scales` may be undefined. So may `args`, which gets the row that each extreme first came from, or -1.
void reduce_bags(const Tensor& out, const Tensor& args, const Tensor& table, const Tensor& ids, const Tensor& offsets,
                 const Tensor& scales, BagMode mode, int64_t skipped, const CheckConfig& check);
// Along dimension 0. The position of no row is the length of that dimension.
void reduce_segments(const Tensor& out, const Tensor& args, const Tensor& source, const Tensor& indptr, BagMode mode,
                     const CheckConfig& check);

// Each id's bag, or -1 if it is in none or selects no row.
Tensor bag_numbers(const Tensor& offsets, const Tensor& ids, bool include_last_offset, const IndexRule& rule,
                   const CheckConfig& check);
// The segment of each of `length` rows, or -1, for each pointer along the last dimension of `indptr`.
Tensor segment_numbers(const Tensor& indptr, int64_t length, const CheckConfig& check);

// The gradient of a bag's table: adds row `numbers[i]` of `grad`, times `scales[i]` if that is defined, to row
// `ids[i]`.
void add_shared_rows(const Tensor& table, const Tensor& ids, const Tensor& grad, const Tensor& numbers,
                     const Tensor& scales, const CheckConfig& check);
// The gradient of its scales.
Tensor dot_shared_rows(const Tensor& table, const Tensor& ids, const Tensor& grad, const Tensor& numbers,
                       const CheckConfig& check);

}  // namespace kernels
}  // namespace safeops::ops
