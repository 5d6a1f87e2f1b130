// An Indexing and a CheckConfig as one string: the last argument of each primitive in a traced graph.
// Exported programs store it, so new fields need defaults, and old ones never change.
#pragma once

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
}  // namespace interpreter

}  // namespace safeops::ops
