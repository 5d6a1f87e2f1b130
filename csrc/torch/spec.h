// An Indexing and a CheckConfig as one string: the last argument of each primitive in a traced graph.
// Exported programs store it, so new fields need defaults, and old ones never change.
#pragma once

#include <c10/util/FunctionRef.h>

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops {

struct Spec {
  Indexing indexing;
  CheckConfig check;
};

std::string encode(const Indexing& indexing);
std::string encode(const Indexing& indexing, const CheckConfig& check);
// Options that were left unset become those in force.
Spec decode(const std::string& spec);

runtime::Options parse_options(std::optional<std::string_view> on_fault, std::optional<std::string_view> finite);

// What only Python can do for the ops. torch/python/host.cpp defines these.
namespace interpreter {
Spec parse_spec(const std::string& json);
[[noreturn]] void throw_assertion_error(const std::string& message);
// The tensor inside the wrappers of torch.func, whose header does not compile outside torch.
Tensor without_transforms(const Tensor& tensor);
// If `table` is a DTensor that is sharded along `dim`, this rank's part of `index`.
Tensor index_into_shards(const Tensor& index, const Tensor& table, int64_t dim);
// "embedding" or "embedding_bag" if that function of torch.nn.functional is running, and its ids as they were passed.
std::pair<Text, Tensor> running_lookup(const Tensor& ids);
// Runs `intercept`, and lets Python add the error of `stock` to a fault that it raises.
void quoting_stock(const std::string& op, c10::function_ref<void()> intercept, c10::function_ref<void()> stock);
// For watch(): whether this thread has ever run Python, and where it is now, as JSON.
bool knows_this_thread();
Text location_of_watched_call();
}  // namespace interpreter

}  // namespace safeops::ops
