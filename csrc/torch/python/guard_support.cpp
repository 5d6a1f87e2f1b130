// Parts of ops, for the callers that name their own faults: the guard, watch() and parallel.gather.
#include "torch/ops/arguments.h"
#include "torch/ops/destination.h"
#include "torch/ops/embedding.h"
#include "torch/ops/embedding_bag.h"
#include "torch/ops/linear.h"
#include "torch/ops/losses.h"
#include "torch/ops/scan.h"
#include "torch/python/bindings.h"
#include "torch/spec.h"

// From safeops._faults.settings.CheckConfig.
template <>
struct pybind11::detail::type_caster<safeops::ops::CheckConfig> {
  PYBIND11_TYPE_CASTER(safeops::ops::CheckConfig, const_name("CheckConfig"));

  bool load(handle source, bool) {
    using safeops::python::to_text;
    const auto fields = reinterpret_borrow<tuple>(source);
    const auto option = [&](int at) { return fields[at].cast<std::optional<std::string>>(); };
    value = {to_text(fields[0]), to_text(fields[1]), to_text(fields[2]),
             safeops::ops::parse_options(option(3), option(4)).over(safeops::runtime::options_in_force())};
    return true;
  }
};

namespace safeops::python {
namespace {

using at::Tensor;
using ops::CheckConfig;

// Binds a function that launches kernels.
template <class Result, class... Parameters>
void def_call(py::module_& module, const char* name, Result (*function)(Parameters...)) {
  module.def(name, [function](Parameters... arguments) {
    const py::gil_scoped_release released;
    if constexpr (std::is_void_v<Result>) {
      runtime::with_one_wait([&] { function(arguments...); });
    } else {
      Result result;
      runtime::with_one_wait([&] { result = function(arguments...); });
      return result;
    }
  });
}

// The kernels read memory as it is.
Tensor materialized(const Tensor& tensor) {
  return tensor.is_conj() || tensor.is_neg() ? tensor.resolve_conj().resolve_neg() : tensor;
}

void scan_values(const Tensor& values, const CheckConfig& check, const std::string& operands) {
  ops::kernels::scan_values(materialized(values), check, operands);
}

void scan_index(const Tensor& index, int64_t size, int64_t dim, bool wraps, std::optional<int64_t> ignored,
                const CheckConfig& check) {
  const IndexRule rule{size, ignored.value_or(-1), ignored.has_value(), wraps ? size : 0};
  ops::kernels::scan_indices(materialized(index), {}, rule, dim, check);
}

// For rules that have no kernel: the op turns its data into integers, of which [0, limit) and one more pass.
void scan_codes(const Tensor& codes, int64_t limit, int64_t excused, const CheckConfig& check,
                const std::string& operands) {
  ops::kernels::scan_indices(materialized(codes), {}, {limit, excused, true}, std::nullopt, check, operands);
}

Tensor sanitized_labels(const Tensor& input, const Tensor& target, int64_t ignore_index, const CheckConfig& check) {
  if (!ops::losses::are_labels(input, target)) return target;
  return ops::losses::sanitized_labels(input, target, ignore_index, check);
}

void renorm_rows(const Tensor& weight, const Tensor& ids, double max_norm, double norm_type, const CheckConfig& check) {
  const Tensor rows = check.index_name ? ops::scan::sanitized(ids, weight.size(0), {.wraps = true}, check) : ids;
  ops::embedding::renorm_(weight, rows, max_norm, norm_type, check.silent());
}

Tensor embedding_gradient(const Tensor& grad, const Tensor& ids, int64_t rows, int64_t padding_row, bool by_frequency,
                          bool sparse, const CheckConfig& check) {
  ops::Shape dense = ops::shape_of(ids);
  dense.push_back(grad.sym_size(-1));
  return ops::embedding::table_gradient(grad.reshape_symint(dense), ids, {rows, dense.back()}, by_frequency, sparse,
                                        {0, 0, std::max<int64_t>(padding_row, -1)}, check);
}

Tensor sparse_gather_gradient(const Tensor& input, int64_t dim, const Tensor& index, const Tensor& grad,
                              const CheckConfig& check) {
  return ops::sparse_gradient(grad, index, input.sym_sizes(), {ops::wrap_dim(dim, input)}, check);
}

Tensor reduce_bags(const Tensor& weight, const Tensor& ids, const Tensor& offsets, bool by_frequency, size_t mode,
                   bool sparse, const std::optional<Tensor>& scales, bool include_last_offset,
                   std::optional<int64_t> padding_idx, const std::vector<int64_t>& reported_shape,
                   const CheckConfig& check) {
  const ops::bags::Options options{std::nullopt, 2,
                                   by_frequency, c10::ArrayRef(ops::kBagModeNames).at(mode),
                                   sparse,       include_last_offset,
                                   padding_idx,  c10::fromIntArrayRefSlow(reported_shape)};
  return ops::bags::reduce(ids, weight, offsets, scales.value_or(Tensor()), options, check);
}

Tensor write_out(const Tensor& out, const Tensor& result, const CheckConfig& check) {
  ops::prepare_out(check, out, result.sym_sizes(), result, {});
  return ops::write_back(out, result);
}

py::object probe_now(const Tensor& values) {
  std::optional<Fault> fault;
  {
    const py::gil_scoped_release released;
    fault = ops::kernels::probe_now(materialized(values));
  }
  return fault ? py::object(to_python(*fault)) : py::none();
}

const char* queue_probe(const Tensor& values, const std::string& operands) {
  constexpr const char* kOutcomes[] = {"queued", "capturing", "out of slots"};
  return kOutcomes[static_cast<int>(ops::kernels::queue_probe(materialized(values), operands))];
}

}  // namespace

void bind_guard_support(py::module_& module) {
  def_call(module, "scan_values", scan_values);
  def_call(module, "scan_index", scan_index);
  def_call(module, "scan_codes", scan_codes);
  def_call(module, "sanitized_labels", sanitized_labels);
  def_call(module, "renorm_rows", renorm_rows);
  def_call(module, "embedding_gradient", embedding_gradient);
  def_call(module, "sparse_gather_gradient", sparse_gather_gradient);
  def_call(module, "reduce_bags", reduce_bags);
  def_call(module, "queue_probe", queue_probe);
  module.def("write_out", torch::wrap_pybind_function(write_out));  // which may warn
  module.def("are_labels", &ops::losses::are_labels);
  module.def("probe_now", &probe_now);
}

}  // namespace safeops::python
