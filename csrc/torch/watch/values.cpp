#include "torch/watch/values.h"

#include "torch/watch/nodes.h"

namespace safeops::watch {
namespace {

// A mask is the least likely cause. An overflow in backward is the most likely, since a scaler makes those.
int suspicion(const BirthPtr& infinity) {
  if (!infinity) return -1;
  if (infinity->is_constant() || (infinity->is_foreign && infinity->kind == kMinusInfinity)) return 0;
  return 1 + (infinity->call && infinity->call->node);
}

void keep_likelier(BirthPtr& infinity, const BirthPtr& other) {
  if (suspicion(other) > suspicion(infinity)) infinity = other;
}

BirthPtr likeliest_infinity(const Value& value) {
  BirthPtr found;
  for (const ValuePtr& input : value.inputs) {
    for (const NonFinite kind : {kPlusInfinity, kMinusInfinity}) keep_likelier(found, input->births[kind]);
  }
  return found;
}

// Of several, it is not known which will do the harm. One that has come a long way has more likely been masked out.
BirthPtr handed_down(const Value& value, NonFinite kind) {
  const auto rank = [&](const BirthPtr& birth) {
    return std::pair(kind == kNan ? 0 : suspicion(birth), birth->is_foreign ? 0 : birth->call->sequence_number);
  };
  BirthPtr found;
  for (const ValuePtr& input : value.inputs) {
    if (const BirthPtr& birth = input->births[kind]; birth && (!found || rank(birth) > rank(found))) found = birth;
  }
  return found;
}

BirthPtr rival_of(const Value& value) {
  for (const ValuePtr& input : value.inputs) {
    for (const BirthPtr& birth : {input->births[kNan], input->rival}) {
      if (birth && birth != value.births[kNan]) return birth;
    }
  }
  return nullptr;
}

std::shared_ptr<Birth> new_birth(const Value& value, NonFinite kind, const WatchedCallPtr& call,
                                 bool is_foreign = false) {
  const Census::Kind& found = value.census.kinds[kind];
  auto birth = std::make_shared<Birth>(
      Birth{call, is_foreign, kind, value.tensor, static_cast<int64_t>(found.count), found.first()});
  for (WatchedCallPtr maker = call; maker && maker->node; birth->forward = maker) {
    birth->is_second_derivative = birth->forward != nullptr;
    maker = maker_of(*maker->node);
  }
  return birth;
}

BirthPtr birth_behind_look(const Value& look, NonFinite kind) {
  for (const ValuePtr& writer : look.inputs) {
    if (!writer->births[kind] && writer->kind == Value::kUnread && writer->call) {
      const auto birth = new_birth(look, kind, writer->call);
      if (kind == kNan) birth->infinity = writer->infinity_given;
      writer->births[kind] = birth;
    }
    if (writer->births[kind]) return writer->births[kind];
  }
  return new_birth(look, kind, look.call, true);
}

// Which elements of its inputs an op combined is not known, so any that could be the cause is taken to be.
BirthPtr birth_of_result(const Value& result, NonFinite kind) {
  if (BirthPtr birth = handed_down(result, kind)) return birth;
  BirthPtr infinity = likeliest_infinity(result);
  const bool is_constant = result.call->constants >> kind & 1;
  const bool is_beside_a_mask = kind == kPlusInfinity && suspicion(infinity) == 0;
  if (kind != kNan && infinity && !is_constant && !is_beside_a_mask) return infinity;
  const auto birth = new_birth(result, kind, result.call);
  if (!is_constant) birth->infinity = std::move(infinity);
  return birth;
}

BirthPtr birth_of_element(const Value& result, NonFinite kind) {
  const Census::Kind& found = result.census.kinds[kind];
  const bool is_where = result.call->op.view() == "where";
  std::vector<std::optional<double>> operands;
  BirthPtr infinity;
  for (const Operand& operand : result.operands) {
    std::optional<double>& number = operands.emplace_back();
    if (operand.source == Operand::kConstant) number = operand.constant;
    if (operand.source == Operand::kSampled) number = found.operand(operand.slot);
    const bool is_passed_over =
        is_where && operands.size() > 1 && operands[0] && (*operands[0] != 0) == (operands.size() == 3);
    if (!operand.value || is_passed_over || (number && std::isfinite(*number))) continue;
    for (const NonFinite given : {kNan, kPlusInfinity, kMinusInfinity}) {
      const BirthPtr& birth = operand.value->births[given];
      if (!birth || (number && kind_of(*number) != given)) continue;
      if (given == kind) return kind == kNan && !is_where ? handed_down(result, kNan) : birth;
      if (given != kNan) keep_likelier(infinity, birth);
    }
  }
  const bool is_constant = result.call->constants >> kind & 1;
  if (kind != kNan && infinity && !is_constant) return infinity;
  const auto birth = new_birth(result, kind, result.call);
  const auto is_sampled = [](const Operand& operand) { return operand.source == Operand::kSampled; };
  if (std::any_of(result.operands.begin(), result.operands.end(), is_sampled)) birth->position = found.sampled();
  birth->operands = std::move(operands);
  if (!is_constant) birth->infinity = std::move(infinity);
  return birth;
}

}  // namespace

Region::Region(const Tensor& tensor)
    : storage(tensor.storage().unsafeGetStorageImpl()), is_dense(tensor.is_non_overlapping_and_dense()) {
  int64_t last = is_dense ? tensor.numel() - 1 : 0;
  for (int64_t dim = 0; !is_dense && dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  begin = tensor.storage_offset() * tensor.element_size();
  end = begin + (last + 1) * tensor.element_size();
}

Description::Description(const Tensor& tensor)
    : shape(tensor.sizes()),
      dtype(tensor.scalar_type()),
      device(tensor.device()),
      is_contiguous(tensor.is_contiguous()),
      region(tensor),
      storage(tensor.storage().getWeakStorageImpl()) {}

void Value::resolve() {
  if (kind == kUnread) infinity_given = likeliest_infinity(*this);
  for (const NonFinite each : {kNan, kPlusInfinity, kMinusInfinity}) {
    if (kind == kUnread) {
      births[each] = handed_down(*this, each);
    } else if (census.kinds[each].count > 0) {
      births[each] = kind == kLook      ? birth_behind_look(*this, each)
                     : operands.empty() ? birth_of_result(*this, each)
                                        : birth_of_element(*this, each);
    }
  }
  if (births[kNan]) rival = rival_of(*this);
  inputs.clear();
  operands.clear();
  is_resolved = true;
}

}  // namespace safeops::watch
