// Launches that only check.
#include "core/conditional_scans.h"
#include "torch/jobs.h"

namespace safeops::ops::kernels {

void scan_values(const Tensor& values, const CheckConfig& check, const std::string& operands) {
  launch(plan_value_scan(view_of(values), dtype_of(values), finite_of(check)), values, check,
         [&] { return operands.empty() ? value_scan_operands(check.value_name, values) : operands; });
}

void scan_indices(const Tensor& index, const Tensor& copy, const IndexRule& rule, std::optional<int64_t> dim,
                  const CheckConfig& check, const std::string& operands) {
  const View copy_view = copy.defined() ? view_of(copy, true) : View{};
  const bool reports = static_cast<bool>(check.index_name);
  launch(plan_index_scan(index_view_of(index), rule, reports, copy.defined() ? &copy_view : nullptr), index, check,
         [&] { return operands.empty() ? index_scan_operands(check.index_name, index, rule, dim) : operands; });
}

void scan_if_used(const Tensor& value, const Tensor& users, int64_t unused, const CheckConfig& check) {
  constexpr int64_t kMostItems = 4096;
  require_one_device(value, users);
  require(value.numel() == 1 && (users.element_size() == 1 || users.scalar_type() == at::kLong),
          "one value needs a mask or labels");
  const MagnitudeTest finite = finite_test(dtype_of(value), finite_of(check));
  if (!finite.enabled() || is_known_to_be_finite(value)) return;
  const Tensor packed = users.contiguous();
  const View own = view_of(value), of_users = view_of(packed);
  const UsedScalar task{std::min(kMostItems, packed.numel()),
                        own.data,
                        own.element_size,
                        finite,
                        of_users.data,
                        of_users.element_size,
                        packed.numel(),
                        unused};
  launch(plan_task(&task, task.items, 8, true), value, check,
         [&] { return json::array("OneValue", json::Encoded{value_scan_operands(check.value_name, value)}); });
}

void scan_fresh_faults(const Tensor& results, const Tensor& given, const CheckConfig& check) {
  require_one_device(results, given);
  require(results.sizes() == given.sizes(), "each result needs what it came from");
  if (!check.checks_values() || is_known_to_be_finite(results)) return;
  const Tensor packed[] = {results.contiguous(), given.contiguous()};
  const auto values_of = [](const Tensor& tensor, Finite finite) {
    const View view = view_of(tensor);
    return FreshFaults::Values{view.data, view.element_size, finite_test(dtype_of(tensor), finite)};
  };
  const FreshFaults task{results.numel(), values_of(packed[0], finite_of(check)), values_of(packed[1], Finite::kAll)};
  launch(plan_task(&task, task.items, 16, true), results, check,
         [&] { return value_scan_operands(check.value_name, results); });
}

bool is_known_to_be_finite(const Tensor& values) {
  return is_on_host(values) && !runtime::offends(plan_value_scan(view_of(values), dtype_of(values), Finite::kAll));
}

bool is_known_to_be_valid(const Tensor& index, const IndexRule& rule) {
  return is_on_host(index) && !runtime::offends(plan_index_scan(index_view_of(index), rule, true, nullptr));
}

}  // namespace safeops::ops::kernels
