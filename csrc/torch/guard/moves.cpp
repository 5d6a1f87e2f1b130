// Gathers, scatters and subscripts.
#include "torch/guard/moves.h"
#include "torch/guard/checks.h"
#include "torch/ops/linear.h"
#include "torch/ops/subscripts.h"
#include "torch/spec.h"
#include "torch/tracking.h"

namespace safeops::guard {
namespace moves {

torch::jit::Stack first_arguments(const GuardedCall& call, size_t count) {
  torch::jit::Stack arguments;
  arguments.reserve(count + 3);
  arguments.insert(arguments.end(), call.arguments().begin(), call.arguments().begin() + count);
  return arguments;
}

bool is_read_along_dim(GuardedCall& call) { return is_read(call.tensor(2), call.tensor(0), call[1].toInt()); }

template <bool kWraps = false>
void scan_along_dim(GuardedCall& call) {
  scan_along(call, "index", call.tensor(2), call.tensor(0), call[1].toInt(), kWraps || call.tensor(0).is_sparse());
}

// For an op of ours that takes stock's arguments as they are.
void compute_along_dim(GuardedCall& call) {
  if (is_read_along_dim(call)) call.run_own(first_arguments(call, call.arguments().size() - call.overload.has_out));
}

// Ours takes the source as a tensor or else a scalar.
void compute_with_source(GuardedCall& call) {
  if (!is_read_along_dim(call)) return;
  torch::jit::Stack arguments = first_arguments(call, 4);
  arguments.emplace(arguments.end() - !call[3].isTensor());
  if (call.overload.rule.op.view() == "scatter") arguments.push_back(call["reduce"]);
  call.run_own(std::move(arguments));
}

Tensor index_of_scattered(GuardedCall& call) { return call.tensor(2); }

Tensor index_of_slices(GuardedCall& call) {
  const Tensor& input = call.tensor(0);
  if (input.dim() == 0) return call.tensor(2).squeeze();
  Shape shape(input.dim() - wrap_dim(call[1].toInt(), input), 1);
  shape[0] = call.tensor(2).sym_numel();
  return call.tensor(2).reshape_symint(shape);
}

void scan_taken_along_dim(GuardedCall& call) {
  const Tensor &input = call.tensor(0), &indices = call.tensor(1);
  if (call[2].isInt()) return scan_along(call, "indices", indices, input, call[2].toInt(), true);
  check_range(call, {"indices", indices, input.numel(), 0});
}

// Stock wraps every index into range before it gathers.
void scan_before_wrapping(GuardedCall& call) {
  if (!call.tensor(1).key_set().has_any(c10::python_ks)) scan_taken_along_dim(call);
}

void scan_flat(GuardedCall& call) { check_range(call, {"index", call.tensor(1), call.tensor(0).numel(), 0, true}); }

void compute_as_given(GuardedCall& call) {
  call.run_own(first_arguments(call, call.arguments().size() - call.overload.has_out));
}

struct Subscripts {
  explicit Subscripts(GuardedCall& call) {
    int64_t dim = 0;
    bool has_mask = false, has_lone_index = false;
    const c10::ArrayRef<IValue> given = call[1].toListRef();
    for (const IValue& value : given) {
      const bool is_given = value.isTensor() && value.toTensor().defined();
      const bool is_mask = is_given && subscripts::is_mask(value.toTensor());
      if (is_given && !is_mask) {
        integers.push_back({dim, &value.toTensor()});
        are_read &= is_read(value.toTensor(), call.tensor(0), dim);
        has_lone_index |= TORCH_GUARD_OR_FALSE(value.toTensor().sym_numel().sym_eq(1));
      }
      has_mask |= is_mask;
      dim += is_mask ? value.toTensor().dim() : 1;
    }
    if (!has_mask || !has_lone_index) return;
    // A mask that selects nothing leaves a lone index beside it unread. Stock waits to count a mask too.
    for (const IValue& value : given) {
      if (value.isTensor() && value.toTensor().defined() && subscripts::is_mask(value.toTensor())) {
        are_read &= value.toTensor().any().item<bool>();
      }
    }
  }

  c10::SmallVector<std::pair<int64_t, const Tensor*>, 4> integers;  // each with its dimension
  bool are_read = true;
};

void scan_subscripts(GuardedCall& call) {
  const Subscripts found(call);
  if (!found.are_read) return;
  for (const auto& [dim, index] : found.integers) {
    check_range(call, {subscripts::name_of_index(dim), *index, call.tensor(0).size(dim), dim, true});
  }
}

// Ours takes the tensors, and one bit for each slice.
torch::jit::Stack subscripted(GuardedCall& call) {
  c10::List<Tensor> tensors;
  int64_t slices = 0, at = 0;
  for (const IValue& value : call[1].toListRef()) {
    TORCH_CHECK(at < 63, "too many indices");
    value.isTensor() && value.toTensor().defined() ? tensors.push_back(value.toTensor()) : void(slices |= 1LL << at);
    ++at;
  }
  return {call[0], std::move(tensors), slices};
}

bool has_work(GuardedCall& call) {
  const Subscripts found(call);
  return found.integers.empty() ? call.check.checks_values() : found.are_read;
}

void compute_index(GuardedCall& call) {
  if (has_work(call)) call.run_own(subscripted(call));
}

// Stock's result follows the strides of its operands, even along a dimension of size 1.
bool is_index_exact(GuardedCall& call) {
  const auto is_packed = [](const Tensor& tensor) {
    return tensor.is_contiguous() && std::ranges::all_of(tensor.sizes(), [](int64_t size) { return size > 1; });
  };
  const c10::ArrayRef<IValue> given = call[1].toListRef();
  return given.size() == 1 && given[0].isTensor() && given[0].toTensor().defined() &&
         has_index_dtype(given[0].toTensor()) && is_packed(given[0].toTensor()) && is_packed(call.tensor(0));
}

void compute_index_put(GuardedCall& call) {
  // Stock makes a tensor of the scalar in `x[i] = -inf`, and a scalar is no fault.
  if (call.tensor(2).dim() == 0 && !call.tensor(2).requires_grad() && !call[3].toBool()) {
    call.check.options.finite = FiniteMode::kOff;
  }
  if (!has_work(call)) return;
  torch::jit::Stack arguments = subscripted(call);
  arguments.insert(arguments.end(), {call[2], call[3]});
  call.run_own(std::move(arguments));
}

void compute_sparse_gradient(GuardedCall& call) {
  const Tensor& input = call.tensor(0);
  if (!is_read_along_dim(call)) return;
  scan_along_dim(call);
  call.finish({sparse_gradient(call.tensor(3), call.tensor(2), input.sym_sizes(), {wrap_dim(call[1].toInt(), input)},
                               call.check.named({}, "grad"))});
}

const bool kAdded = add_rules({
    {.op = "gather",
     .aten_ops = {"gather"},
     .scan = scan_along_dim,
     .compute = compute_along_dim,
     .is_exact = always,
     .scan_hidden =
         [](GuardedCall& call) { scan_sharded(call, "index", call.tensor(2), call.tensor(0), call[1].toInt()); },
     .is_checked_by_stock = true},
    {.op = "gather",
     .aten_ops = {"_gather_sparse_backward"},
     .scan = scan_along_dim,
     .compute = compute_sparse_gradient},
    {.op = "index_select",
     .aten_ops = {"index_select"},
     .scan = scan_along_dim,
     .compute = compute_along_dim,
     .is_exact = always,
     .scans_any_table = true,
     .is_checked_by_stock = true},
    {.op = "take_along_dim",
     .aten_ops = {"take_along_dim"},
     .scan = scan_taken_along_dim,
     .compute = compute_as_given,
     .scan_hidden = scan_before_wrapping,
     .is_checked_by_stock = true},
    {.op = "take",
     .aten_ops = {"take"},
     .scan = scan_flat,
     .compute = compute_as_given,
     .is_exact = always,
     .is_checked_by_stock = true},
    {.op = "index",
     .aten_ops = {"index"},
     .scan = scan_subscripts,
     .compute = compute_index,
     .is_exact = is_index_exact,
     .scans_any_table = true,
     .is_checked_by_stock = true},
    {.op = "scatter",
     .aten_ops = {"scatter", "scatter_"},
     .scan = scan_along_dim,
     .compute = compute_with_source,
     .is_checked_by_stock = true},
    {.op = "scatter_add",
     .aten_ops = {"scatter_add", "scatter_add_"},
     .scan = scan_along_dim,
     .compute = compute_along_dim,
     .is_checked_by_stock = true},
    {.op = "scatter_reduce",
     .aten_ops = {"scatter_reduce", "scatter_reduce_"},
     .scan = scan_along_dim,
     .compute = compute_along_dim,
     .index_of_terms = index_of_scattered,
     .is_checked_by_stock = true},
    {.op = "index_add",
     .aten_ops = {"index_add", "index_add_"},
     .scan = scan_along_dim,
     .compute = compute_along_dim,
     .is_checked_by_stock = true},
    {.op = "index_copy",
     .aten_ops = {"index_copy", "index_copy_"},
     .scan = scan_along_dim,
     .compute = compute_along_dim,
     .is_checked_by_stock = true},
    {.op = "index_fill",
     .aten_ops = {"index_fill", "index_fill_"},
     .scan = scan_along_dim<true>,
     .compute = compute_with_source,
     .is_checked_by_stock = true},
    {.op = "index_reduce",
     .aten_ops = {"index_reduce", "index_reduce_"},
     .scan = scan_along_dim,
     .compute = compute_along_dim,
     .index_of_terms = index_of_slices,
     .is_checked_by_stock = true},
    {.op = "put",
     .aten_ops = {"put", "put_"},
     .scan = scan_flat,
     .compute = compute_as_given,
     .is_checked_by_stock = true},
    {.op = "index_put",
     .aten_ops = {"index_put", "index_put_", "_index_put_impl_"},
     .scan = scan_subscripts,
     .compute = compute_index_put,
     .scans_any_table = true,
     .is_checked_by_stock = true},
});

}  // namespace moves

bool is_read(const Tensor& index, const Tensor& table, int64_t dim) {
  return !is_empty(index) && (!is_empty(table) || size_of(table, wrap_dim(dim, table)) == 0);
}

void scan_along(GuardedCall& call, const Text& name, const Tensor& index, const Tensor& table, int64_t dim,
                bool wraps) {
  dim = wrap_dim(dim, table);
  if (is_read(index, table, dim)) check_range(call, {name, index, size_of(table, dim).expect_int(), dim, wraps});
}

void scan_sharded(GuardedCall& call, const Text& name, const Tensor& index, const Tensor& table, int64_t dim) {
  if (!table.key_set().has_any(c10::python_ks)) return;
  const Tensor local = interpreter::index_into_shards(index, table, wrap_dim(dim, table));
  if (local.defined()) scan_along(call, name, local, table, dim);
}

}  // namespace safeops::guard
