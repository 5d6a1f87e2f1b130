#include "torch/guard/entries.h"

#include <ATen/ops/_embedding_bag_forward_only_ops.h>
#include <ATen/ops/_embedding_bag_ops.h>
#include <ATen/ops/_index_put_impl_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/cross_entropy_loss_ops.h>
#include <ATen/ops/embedding_bag_ops.h>
#include <ATen/ops/embedding_dense_backward_ops.h>
#include <ATen/ops/embedding_ops.h>
#include <ATen/ops/gather_ops.h>
#include <ATen/ops/index_add_ops.h>
#include <ATen/ops/index_copy_ops.h>
#include <ATen/ops/index_fill_ops.h>
#include <ATen/ops/index_ops.h>
#include <ATen/ops/index_put_ops.h>
#include <ATen/ops/index_select_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/nll_loss_backward_ops.h>
#include <ATen/ops/nll_loss_forward_ops.h>
#include <ATen/ops/nll_loss_nd_ops.h>
#include <ATen/ops/put_ops.h>
#include <ATen/ops/scatter_add_ops.h>
#include <ATen/ops/scatter_ops.h>
#include <ATen/ops/scatter_reduce_ops.h>
#include <ATen/ops/take_along_dim_ops.h>
#include <ATen/ops/take_ops.h>

#include "torch/guard/intercept.h"
#include "torch/guard/state.h"
#include "torch/guard/stock_errors.h"
#include "torch/tracking.h"

namespace safeops::guard {
namespace entries {

using Key = c10::DispatchKey;
using Keys = c10::DispatchKeySet;

class Entry final : public c10::OperatorKernel {
 public:
  Entry(const Overload& overload, Key key)
      : overload_(overload),
        key_(key),
        is_autograd_(key == Key::AutogradCPU || key == Key::AutogradCUDA),
        below_(is_autograd_ ? c10::after_autograd_keyset : Keys(Keys::FULL_AFTER, key)) {}

  void operator()(const c10::OperatorHandle& op, Keys keys, torch::jit::Stack* stack) {
    if (!wants(keys)) return op.redispatchBoxed(next(keys), stack);
    const auto intercept = [&] {
      GuardedCall call(overload_, *stack, next(keys));
      if (key_ == Key::BackendSelect) return intercept_beneath_autograd(call);
      is_autograd_ ? intercept_above_autograd(call) : intercept_above_vmap(call);
    };
    C10_UNLIKELY(state & kQuotesStock) ? quoting_stock(overload_, *stack, next(keys), intercept) : intercept();
  }

  Keys next(Keys keys) const {
    if (!is_autograd_) return keys & below_;
    // A tracer may have a kernel of its own for the alias.
    const Keys next = (keys & below_).add(Key::AutogradOther);
    return keys.has(Key::PythonDispatcher) ? next.add(Key::PythonDispatcher) : next;
  }

  // A quick look, which spares most calls the boxing of their arguments.
  bool wants(Keys keys) const {
    const uint8_t now = state.load(std::memory_order_relaxed);
    if (C10_LIKELY(!is_on(now)) && (!(now & kHasGoneOn) || !in_backward())) return false;
    if (key_ == Key::BackendSelect && !covers(next(keys).highestPriorityTypeId())) return false;
    if (runtime::interception().is_on) return false;
    // Only the boxed call can ask whether its device is capturing a graph.
    if (key_ != Key::AutogradCPU || overload_.is_composite || !has_plain_keys(keys)) return true;
    return runtime::is_simulating() || Policy(overload_.rule, false).replaces_stock();
  }

  const c10::OperatorHandle& op() const { return overload_.op; }

 private:
  bool covers(Key backend) const {
    const Rule& rule = overload_.rule;
    switch (backend) {
      case Key::CPU:
      case Key::CUDA: return !rule.is_for_sparse;
      case Key::SparseCPU:
      case Key::SparseCUDA: return rule.is_for_sparse || rule.scans_any_table;
      case Key::SparseCsrCPU:
      case Key::SparseCsrCUDA: return rule.is_for_sparse;
      case Key::QuantizedCPU:
      case Key::QuantizedCUDA: return rule.scans_any_table;
      default: return false;
    }
  }

  const Overload& overload_;
  Key key_;
  bool is_autograd_;
  Keys below_;
};

template <class Signature>
struct Unboxed;

template <class Result, class... Arguments>
struct Unboxed<Result(Arguments...)> {
  static torch::CppFunction make(std::unique_ptr<Entry> owned) {
    const Entry* const entry = owned.get();
    const auto op = entry->op().typed<Result(Arguments...)>();
    const auto boxed = c10::BoxedKernel::makeFromFunctor(std::move(owned));
    return torch::CppFunction([entry, op, boxed](Keys keys, Arguments... arguments) -> Result {
      if (!entry->wants(keys)) return op.redispatch(entry->next(keys), std::forward<Arguments>(arguments)...);
      using Boxing = c10::impl::BoxedKernelWrapper<Result(Arguments...)>;
      return Boxing::call(boxed, op, keys, std::forward<Arguments>(arguments)...);
    });
  }
};

using Maker = torch::CppFunction (*)(std::unique_ptr<Entry>);

template <class... Ops>
std::unordered_map<c10::OperatorName, Maker> unboxed() {
  return {{{Ops::name, Ops::overload_name}, Unboxed<typename Ops::schema>::make}...};
}

// Boxing would add a tenth to a small call, and each signature adds to the build. These are the common ops.
torch::CppFunction kernel_for(const Overload& overload, Key key) {
  using namespace at::_ops;
  namespace aten = at::_ops;
  static const auto makers =
      unboxed<aten::embedding, embedding_dense_backward, embedding_bag_padding_idx, _embedding_bag,
              _embedding_bag_forward_only, aten::gather, aten::index_select, aten::take_along_dim, aten::take,
              index_Tensor, scatter_src, scatter__src, scatter_value, scatter__value, aten::scatter_add,
              aten::scatter_add_, scatter_reduce_two, scatter_reduce__two, aten::index_add, aten::index_add_,
              aten::index_copy, aten::index_copy_, index_fill_int_Scalar, index_fill__int_Scalar, aten::index_put,
              aten::index_put_, _index_put_impl_, aten::put, aten::put_, cross_entropy_loss, nll_loss_nd,
              nll_loss_forward, nll_loss_backward, mm, mm_out, bmm, bmm_out, addmm, addmm_out>();
  auto entry = std::make_unique<Entry>(overload, key);
  const auto found = makers.find(overload.op.operator_name());
  return found == makers.end() ? torch::CppFunction::makeFromBoxedFunctor(std::move(entry))
                               : found->second(std::move(entry));
}

c10::SmallVector<Key, 4> keys_for(const Overload& overload) {
  const Rule& rule = overload.rule;
  c10::SmallVector<Key, 4> keys{Key::BackendSelect};
  if (overload.is_composite || !(overload.has_out || rule.is_for_sparse)) {
    keys.append({Key::AutogradCPU, Key::AutogradCUDA});
  }
  const bool is_seen_by_vmap = rule.before_vmap || rule.is_transparent || (overload.is_composite && rule.scan_hidden);
  if (is_seen_by_vmap && !overload.has_out) keys.push_back(Key::FuncTorchVmapMode);
  return keys;
}

// An overload that takes a dimension by name, or whose `out` was generated, calls another one.
bool only_calls_another(const Overload& overload) {
  return overload.op.schema().overload_name().find("imname") != std::string::npos ||
         (overload.has_out && overload.op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd));
}

std::vector<Overload> find_overloads() {
  std::unordered_map<std::string, const Rule*> named;
  for (const Rule& rule : rules()) {
    for (const std::string& name : rule.aten_ops) named["aten::" + name] = &rule;
  }
  std::vector<Overload> found;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto rule = named.find(name.name);
    if (rule == named.end()) rule = named.find(name.name + "." + name.overload_name);
    const auto op = rule == named.end() ? std::nullopt : c10::Dispatcher::singleton().findSchema(name);
    if (!op) continue;
    if (const Overload overload(*rule->second, *op); !only_calls_another(overload)) found.push_back(overload);
  }
  return found;
}

}  // namespace entries

const std::vector<Overload>& overloads() {
  static const auto& all = *new std::vector<Overload>(entries::find_overloads());
  return all;
}

void install() {
  [[maybe_unused]] static const torch::Library* const library = [] {
    auto* aten = new torch::Library(torch::Library::IMPL, "aten", {}, __FILE__, __LINE__);
    for (const Overload& overload : overloads()) {
      for (const c10::DispatchKey key : entries::keys_for(overload)) {
        if (overload.op.hasKernelForDispatchKey(key)) continue;  // somebody else's
        aten->impl(c10::toString(overload.op.operator_name()).c_str(), key, entries::kernel_for(overload, key));
      }
    }
    return aten;
  }();
}

}  // namespace safeops::guard
