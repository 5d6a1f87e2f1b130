#include "torch/watch/signatures.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>

#include "runtime/fork_safe_mutex.h"

namespace safeops::watch {
namespace {

using enum Signature::Role;

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

// The ops of c10d end in an underscore if they write their first argument, and declare nothing.
Signature::Role role_in_collective(std::string_view name, size_t position) {
  if (position > 0 || !name.ends_with('_')) return kRead;
  return name.starts_with("allreduce") || is_among(name, {"broadcast_", "reduce_"}) ? kUpdated : kOverwritten;
}

Signature::Role role_of(std::string_view name, const c10::Argument& argument, size_t position) {
  if (argument.name().starts_with("running_") && name.ends_with("norm")) {
    return kUpdated;  // though the schema does not say so
  }
  if (argument.alias_info() && argument.alias_info()->isWrite()) {
    const bool fills = is_among(name, {"copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_",
                                       "exponential_", "_foreach_copy_", "_foreach_zero_"});
    return argument.is_out() || fills ? kOverwritten : kUpdated;
  }
  if (position == 0) return name.ends_with("_like") || name.starts_with("new_") ? kIgnored : kRead;
  return name.ends_with("_as") || name == "to" ? kIgnored : kRead;
}

Signature described(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string_view space = std::string_view(schema.name()).substr(0, schema.name().find("::"));
  const std::string_view name = std::string_view(schema.name()).substr(space.size() + 2);
  const bool is_in_place = name.ends_with('_') && !name.ends_with("__");
  Signature signature{schema.name(), schema.overload_name(),
                      Text(std::string(name.substr(0, name.size() - is_in_place)))};
  if (space.find("c10d") != space.npos) signature.kind = WatchedCall::kCollective;
  if (space == "aten" && (name.starts_with("empty") || name.starts_with("new_empty")))
    signature.kind = WatchedCall::kUnwritten;
  signature.is_for_each = name.starts_with("_foreach_") || name.starts_with("_amp_foreach_");
  signature.changes_only_metadata =
      op.hasTag(at::Tag::inplace_view) || is_among(name, {"requires_grad_", "record_stream"});
  const c10::AliasInfo* const alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  signature.is_view = alias && !alias->isWrite();
  signature.is_test = is_among(name, {"item", "isnan", "isinf", "isfinite"});
  signature.is_assignment = is_among(name, {"fill_", "copy_", "index_put_"});
  signature.has_summing_backward = name.starts_with("expand") || is_among(name, {"broadcast_to", "unfold"});
  const bool may_copy = space != "aten" || op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
  signature.is_handing_over = name == "lift_fresh";
  signature.changes_only_metadata |=
      signature.is_view && !may_copy && !signature.has_summing_backward && !signature.is_handing_over;

  const bool is_cast = is_among(name, {"to", "_to_copy", "type_as", "copy_"});
  const bool is_element_wise = is_cast || op.hasTag(at::Tag::pointwise);
  for (const c10::Argument& argument : schema.arguments()) {
    const size_t position = signature.roles.size();
    const auto role = space == "c10d" ? role_in_collective(name, position) : role_of(name, argument, position);
    signature.roles.push_back(role);
    const auto optional = argument.type()->cast<c10::OptionalType>();
    const c10::TypeKind type = (optional ? optional->getElementType() : argument.type())->kind();
    const bool is_number = type == c10::TypeKind::TensorType || type == c10::TypeKind::NumberType;
    if (is_element_wise && is_number && role <= kUpdated && argument.name() != "alpha" && !argument.kwarg_only()) {
      signature.operands.push_back(position);
    }
  }
  if (name == "rsub") {  // `1 - x`
    signature.op = "sub";
    std::reverse(signature.operands.begin(), signature.operands.end());
  }
  if (signature.operands.size() > kMostOperands) signature.operands.clear();
  return signature;
}

// They are never freed, and an op that is defined again gets a new one only if its schema differs.
const Signature* interned(const c10::OperatorHandle& op) {
  static auto& signatures = *new std::map<std::string, Signature>;
  const std::string key = c10::toString(op.schema());
  Signature signature = described(op);
  const std::lock_guard lock(runtime::fork_safe_mutex<Signature>());
  return &signatures.try_emplace(key, std::move(signature)).first->second;
}

}  // namespace

const Signature* signature_of(const at::RecordFunction& record) {
  // By the address of the schema's own string, since asking the record for the schema would copy it.
  static auto& known = *new std::unordered_map<const char*, const Signature*>;
  const char* const name = record.name();
  {
    const std::lock_guard lock(runtime::fork_safe_mutex<Signature>());
    const auto found = known.find(name);
    const Signature* signature = found == known.end() ? nullptr : found->second;
    if (signature && signature->qualified_name == name && signature->overload_name == record.overload_name() &&
        signature->roles.size() == record.num_inputs()) {
      return signature;
    }
  }
  const std::optional<c10::OperatorName> op_name = record.operator_name();
  const auto op = op_name ? c10::Dispatcher::singleton().findSchema(*op_name) : std::nullopt;
  if (!op) return nullptr;
  const Signature* signature = interned(*op);
  const std::lock_guard lock(runtime::fork_safe_mutex<Signature>());
  return known[name] = signature;
}

}  // namespace safeops::watch
