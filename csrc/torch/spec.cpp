#include "torch/spec.h"

#include <unordered_map>

#include "runtime/fork_safe_mutex.h"

namespace safeops::ops {
namespace {

constexpr size_t kMostCachedSpecs = 4096;

template <class Choice, size_t kCount>
std::optional<Choice> parse_choice(const char* option, const std::string_view (&names)[kCount],
                                   std::optional<std::string_view> name) {
  if (!name) return std::nullopt;
  const auto found = std::find(names, names + kCount, *name);
  TORCH_CHECK_VALUE(found != names + kCount, option, " cannot be '", *name, "'");
  return static_cast<Choice>(found - names);
}

template <class Choice>
Text name_of_choice(const std::string_view* names, std::optional<Choice> choice) {
  return choice ? Text(std::string(names[static_cast<int>(*choice)])) : Text();
}

Spec parse_once(const std::string& json) {
  static auto& cache = *new std::unordered_map<std::string, Spec>;
  std::unique_lock lock(runtime::fork_safe_mutex<Spec>());
  if (const auto known = cache.find(json); known != cache.end()) return known->second;
  lock.unlock();  // the holder of the GIL may be waiting for it
  Spec spec = interpreter::parse_spec(json);
  lock.lock();
  if (cache.size() >= kMostCachedSpecs) cache.clear();
  return cache[json] = std::move(spec);
}

}  // namespace

runtime::Options parse_options(std::optional<std::string_view> on_fault, std::optional<std::string_view> finite) {
  return {parse_choice<OnFault>("on_fault", runtime::kOnFaultNames, on_fault),
          parse_choice<FiniteMode>("finite", runtime::kFiniteNames, finite)};
}

std::string encode(const Indexing& indexing) {
  return json::object("dim", indexing.dim, "batch_dims", indexing.batch_dims, "skipped", indexing.skipped, "index_axes",
                      indexing.index_axes, "table_axes", indexing.table_axes, "dense_axes", indexing.dense_axes,
                      "wraps", indexing.wraps, "span", indexing.span);
}

std::string encode(const Indexing& indexing, const CheckConfig& check) {
  const std::string fields =
      json::object("op", check.op, "index_name", check.index_name, "value_name", check.value_name, "on_fault",
                   name_of_choice(runtime::kOnFaultNames, check.options.on_fault), "finite",
                   name_of_choice(runtime::kFiniteNames, check.options.finite), "phase",
                   check.is_backward ? "backward" : "forward", "place", json::Encoded{check.location.json.view()});
  return json::array(json::Encoded{encode(indexing)}, json::Encoded{fields});
}

Spec decode(const std::string& json) {
  Spec spec = parse_once(json);
  spec.check.options = spec.check.options.over(runtime::options_in_force());
  return spec;
}

}  // namespace safeops::ops
