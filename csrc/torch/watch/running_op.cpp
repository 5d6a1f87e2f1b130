#include "torch/watch/running_op.h"

#include <ATen/ExpandUtils.h>
#include <ATen/SequenceNumber.h>

#include "torch/kernels.h"
#include "torch/spec.h"
#include "torch/tracking.h"
#include "torch/watch/nodes.h"

namespace safeops::watch {
namespace {

using enum Signature::Role;

// Calls visit(tensor, its place in a list or -1).
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) return value.toTensor().defined() ? visit(value.toTensor(), -1) : void();
  if (!value.isList()) return;
  int64_t element = 0;
  for (const c10::IValue& item : value.toListRef()) {
    if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor(), element);
    if (item.isTensorList()) {  // as c10d's are
      for (const c10::IValue& inner : item.toListRef()) visit(inner.toTensor(), -1);
    }
    ++element;
  }
}

std::optional<double> number_in(const c10::IValue& value, bool is_assigned) {
  if (value.isDouble()) return value.toDouble();
  if (value.isInt()) return value.toInt();
  if (!value.isTensor() || !value.toTensor().defined()) return std::nullopt;
  const Tensor& tensor = value.toTensor();
  const Dtype dtype = ops::kernels::dtype_of(tensor);
  if (!ops::has_plain_keys(tensor.key_set()) || !can_be_operand(dtype)) return std::nullopt;
  const bool is_python_number =
      tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
      (is_assigned && tensor.dim() == 0 && tensor.is_cpu() && !tensor.requires_grad() &&
       tensor.storage().nbytes() == static_cast<size_t>(tensor.element_size()) && !is_on_tape(tensor));
  if (!is_python_number) return std::nullopt;
  return number_at(static_cast<const char*>(tensor.const_data_ptr()), dtype);
}

// A tensor over all of a storage, made without the dispatcher.
Tensor spanning(c10::intrusive_ptr<c10::StorageImpl> storage, at::ScalarType dtype) {
  const int64_t size = storage->nbytes() / c10::elementSize(dtype);
  const c10::DispatchKeySet keys(storage->device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(std::move(storage)), keys,
                                                         c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({size});
  return tensor;
}

}  // namespace

std::shared_ptr<WatchedCall> call_here(Text op, WatchedCall::Kind kind) {
  auto call =
      std::make_shared<WatchedCall>(WatchedCall{std::move(op), kind, ops::interpreter::location_of_watched_call()});
  call->sequence_number = runtime::sequence_number();
  call->node = running_node(&call->node_name);
  return call;
}

RunningOp::RunningOp(const Signature& signature, c10::ArrayRef<const c10::IValue> arguments,
                     const RunningFunction* function)
    : signature_(signature), function_(function), first_node_(at::sequence_number::peek()) {
  constexpr c10::DispatchKeySet kRewriting =
      c10::DispatchKeySet({c10::DispatchKey::Python, c10::DispatchKey::Functionalize}) | c10::functorch_transforms_ks;
  for (size_t position = 0; position < std::min(arguments.size(), signature.roles.size()); ++position) {
    if (const std::optional<double> number = number_in(arguments[position], signature.is_assignment && position > 0)) {
      numbers_.emplace_back(position, *number);
      continue;
    }
    for_each_tensor(arguments[position], [&](const Tensor& tensor, int64_t element) {
      is_rewritten_ |= tensor.key_set().has_any(kRewriting);
      saves_for_backward_ |= tensor.requires_grad();
      arguments_.push_back({position, element, signature.roles[position], tensor, {}});
    });
  }
  saves_for_backward_ &= c10::GradMode::is_enabled();
}

void RunningOp::look_at_what_it_will_write() {
  const bool is_collective = signature_.kind == WatchedCall::kCollective;  // which may still be running when it returns
  for (Argument& argument : arguments_) {
    argument.floats = floats_of(argument.tensor);
    if (argument.role == kUpdated || (is_collective && argument.role == kRead)) value_of(argument);
  }
}

void RunningOp::note_intermediate(const c10::IValue& result) {
  if (!saves_for_backward_ || !result.isTensor()) return;
  const Tensor& tensor = result.toTensor();
  if (!tensor.defined() || !tensor.is_floating_point() || !ops::has_plain_keys(tensor.key_set())) return;
  const c10::StorageImpl* const storage = tensor.storage().unsafeGetStorageImpl();
  const auto is_it = [&](const auto& known) { return known.first._unsafe_get_target() == storage; };
  const auto recent = intermediates_.end() - std::min<size_t>(intermediates_.size(), 4);  // an RNN makes thousands
  if (is_argument(storage) || std::any_of(recent, intermediates_.end(), is_it)) return;
  intermediates_.emplace_back(tensor.storage().getWeakStorageImpl(), tensor.scalar_type());
}

void RunningOp::finish(c10::ArrayRef<c10::IValue> results) {
  saves_for_backward_ = false;
  c10::SmallVector<const c10::StorageImpl*, 4> written;
  const auto write = [&](const Tensor& floats, int64_t element) {
    record_result(floats, element);
    written.push_back(floats.storage().unsafeGetStorageImpl());
  };
  if (signature_.is_test && !is_rewritten_ && !arguments_.empty() && arguments_[0].floats.defined()) {
    exchange_last_tested(runtime::current_owner(), value_of(arguments_[0]));
  }
  if (signature_.is_handing_over && !is_rewritten_) {
    if (const Tensor floats = floats_of(arguments_.at(0).tensor); floats.defined()) forget(floats);
  } else if (!is_rewritten_) {
    for (Argument& argument : arguments_) {
      const bool is_written = argument.role == kUpdated || argument.role == kOverwritten;
      if (const Tensor floats = is_written ? floats_of(argument.tensor) : Tensor(); floats.defined()) {
        write(floats, argument.element);
      }
    }
    for (const c10::IValue& result : results) {
      for_each_tensor(result, [&](const Tensor& tensor, int64_t element) {
        const Tensor floats = floats_of(tensor);
        if (floats.defined() && !is_argument(floats.storage().unsafeGetStorageImpl())) write(floats, element);
      });
    }
  }
  for (const auto& [weak, dtype] : intermediates_) {
    auto storage = weak.lock();
    if (!storage || std::find(written.begin(), written.end(), storage.get()) != written.end()) continue;
    if (const Tensor floats = floats_of(spanning(std::move(storage), dtype));
        floats.defined() && !is_quickly_seen_to_be_finite(floats)) {
      record_unread(floats, [&](Value& value) { add_inputs(value, -1); });
    }
  }
  const bool can_make_one = !written.empty() || is_rewritten_ || signature_.has_summing_backward;
  if (const uint64_t end = at::sequence_number::peek(); can_make_one && end > first_node_) {
    note_nodes(first_node_, end, signature_.op, signature_.kind, call_ ? call_->location : Text());
  }
}

const WatchedCallPtr& RunningOp::call() {
  if (call_) return call_;
  const bool is_for_a_kernel = signature_.kind == WatchedCall::kUnwritten && function_;
  const auto call = call_here(is_for_a_kernel ? function_->name : signature_.op, signature_.kind);
  if (!arguments_.empty() && ops::has_plain_keys(arguments_[0].tensor.key_set())) {
    call->input_shape = arguments_[0].tensor.sizes();
  }
  for (const auto& [position, number] : numbers_) {
    if (!std::isfinite(number)) call->constants |= 1 << kind_of(number);
  }
  return call_ = call;
}

const ValuePtr& RunningOp::value_of(Argument& argument) {
  if (!argument.value) {
    // Only once a result is bad is it worth another pass over what looked finite when it was written.
    const Look how{.distrusts_host = distrusts_host_ && argument.role == kRead};
    argument.value = argument.floats.defined() ? look(argument.floats, how, [&] { return call(); }) : nullptr;
  }
  return *argument.value;
}

// What it wrote over comes last, since it may have kept only a part of that.
void RunningOp::add_inputs(Value& value, int64_t element) {
  value.call = call();
  distrusts_host_ = value.census.kinds[kNan].count + value.census.kinds[kPlusInfinity].count > 0;
  for (const Signature::Role role : {kRead, kUpdated}) {
    for (Argument& argument : arguments_) {
      const bool is_paired = !signature_.is_for_each || argument.element < 0 || argument.element == element;
      if (argument.role == role && is_paired) value.inputs.push_back(value_of(argument));
    }
  }
  if (signature_.kind != WatchedCall::kUnwritten || !function_) return;
  for (const Tensor& input : function_->inputs) {
    if (const Tensor floats = floats_of(input); floats.defined()) {
      value.inputs.push_back(look(floats, {}, [&] { return call(); }));
    }
  }
}

// False if some operand cannot be read beside the result.
bool RunningOp::plan_operands(const Tensor& floats, c10::SmallVectorImpl<Operand>& operands,
                              c10::SmallVectorImpl<Tensor>& sampled) {
  if (floats.is_complex()) return false;
  for (const size_t position : signature_.operands) {
    const auto is_it = [&](const auto& number) { return number.first == position; };
    if (const auto number = std::find_if(numbers_.begin(), numbers_.end(), is_it); number != numbers_.end()) {
      operands.push_back({Operand::kConstant, position, 0, number->second});
    } else if (const Argument* argument = argument_at(position)) {
      const Tensor& tensor = argument->tensor;
      if (!ops::has_plain_keys(tensor.key_set()) || !can_be_operand(ops::kernels::dtype_of(tensor)) ||
          !at::is_expandable_to(tensor.sizes(), floats.sizes())) {
        return false;
      }
      const bool is_there = tensor.device() == floats.device() && !tensor.is_alias_of(floats);
      operands.push_back(
          {is_there ? Operand::kSampled : Operand::kUnknown, position, static_cast<int>(sampled.size())});
      if (is_there) sampled.push_back(tensor);
    }
  }
  return true;
}

void RunningOp::record_result(const Tensor& floats, int64_t element) {
  const auto is_on_gpu = [](const Argument& argument) { return argument.tensor.is_cuda(); };
  const bool may_be_on_its_way = floats.is_cpu() && std::any_of(arguments_.begin(), arguments_.end(), is_on_gpu);
  if (signature_.kind != WatchedCall::kOp || may_be_on_its_way) {
    return record_unread(floats, [&](Value& value) { add_inputs(value, element); });
  }
  c10::SmallVector<Operand, kMostOperands> operands;
  c10::SmallVector<Tensor, kMostOperands> sampled;
  if (!plan_operands(floats, operands, sampled)) operands.clear(), sampled.clear();
  record(floats, sampled, [&](Value& value) {
    add_inputs(value, element);
    for (Operand& operand : operands) {
      if (Argument* argument = argument_at(operand.position)) operand.value = value_of(*argument);
    }
    value.operands = std::move(operands);
  });
}

RunningOp::Argument* RunningOp::argument_at(size_t position) {
  const auto is_it = [&](const Argument& argument) { return argument.position == position; };
  const auto found = std::find_if(arguments_.begin(), arguments_.end(), is_it);
  return found == arguments_.end() ? nullptr : &*found;
}

bool RunningOp::is_argument(const c10::StorageImpl* storage) const {
  return std::any_of(arguments_.begin(), arguments_.end(), [&](const Argument& argument) {
    return argument.floats.defined() && argument.floats.storage().unsafeGetStorageImpl() == storage;
  });
}

}  // namespace safeops::watch
