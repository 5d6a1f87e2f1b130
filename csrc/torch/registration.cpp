#include "torch/registration.h"

#include "torch/running_call.h"
#include "torch/spec.h"
#include "torch/tracking.h"

namespace safeops::ops {
namespace {

// Never taken down: a daemon thread may be inside an op during exit.
torch::Library& library() {
  static auto* const fragment = new torch::Library(torch::Library::FRAGMENT, "safeops", {}, __FILE__, __LINE__);
  return *fragment;
}

std::map<std::string, DefinedOp>& defined_public_ops() {
  static auto& defined = *new std::map<std::string, DefinedOp>;
  return defined;
}

class PublicKernel final : public c10::OperatorKernel {
 public:
  PublicKernel(const PublicOp& op, boxing::Body body, bool has_out)
      : names_(op.names), body_(std::move(body)), takes_out_(op.returns_with_out), has_out_(has_out) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const RunningCall running(op.schema(), arguments);
    const Tensor& first = arguments[0].toTensor();
    c10::IValue out = has_out_ ? torch::jit::pop(*stack) : c10::IValue();
    const auto text = [&](int at) { return boxing::unbox<std::optional<std::string_view>>(stack->end()[at]); };
    CheckConfig check = names_;
    check.options = parse_options(text(-3), text(-2));
    if (const auto call_site = text(-1)) check.location = {Text(std::string(*call_site)), true};
    // A compiler passes the options that it guards on. Export leaves them for the time when the program runs.
    if (!check.location.is_traced || are_plain(first)) check.options = check.options.over(runtime::options_in_force());
    torch::jit::drop(*stack, 3);
    if (takes_out_) stack->push_back(std::move(out));
    runtime::with_one_wait([&] { body_(check, *stack); });
  }

 private:
  CheckConfig names_;
  boxing::Body body_;
  bool takes_out_, has_out_;
};

void define_overload(const PublicOp& op, const boxing::Body& body, bool has_out) {
  const c10::OperatorHandle handle =
      define_op(c10::str(op.name, has_out ? ".checked_out(" : ".checked(", op.arguments,
                         ", str? on_fault=None, str? finite=None, str? call_site=None",
                         has_out ? ", *, Tensor(a!) out) -> " : ") -> ", has_out ? op.returns_with_out : op.returns));
  // The others have fallbacks that would take the op as a whole.
  using Key = c10::DispatchKey;
  for (const Key key : {Key::CompositeImplicitAutograd, Key::FuncTorchBatchedDecomposition, Key::Functionalize,
                        Key::Conjugate, Key::Negative}) {
    auto kernel = std::make_unique<PublicKernel>(op, body, has_out);
    implement_op(handle, key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
}

}  // namespace

c10::OperatorHandle define_op(const std::string& schema) {
  // TorchScript would drop an op that returns nothing, unless it is told to assume side effects.
  const auto aliasing =
      schema.ends_with("()") ? c10::AliasAnalysisKind::CONSERVATIVE : c10::AliasAnalysisKind::FROM_SCHEMA;
  c10::FunctionSchema parsed = torch::schema(schema.c_str(), aliasing);
  const std::string name = "safeops::" + parsed.name(), overload = parsed.overload_name();
  library().def(std::move(parsed), {at::Tag::pt2_compliant_tag});
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
}

void implement_op(const c10::OperatorHandle& op, c10::DispatchKey key, torch::CppFunction&& kernel) {
  library().impl(c10::toString(op.operator_name()).c_str(), key, std::move(kernel));
}

const std::map<std::string, DefinedOp>& public_ops() { return defined_public_ops(); }

void boxing::define(const PublicOp& op, const Body& body) {
  defined_public_ops()[op.name] = {op.names, body, op.returns_with_out != nullptr};
  define_overload(op, body, false);
  if (op.returns_with_out) define_overload(op, body, true);
}

}  // namespace safeops::ops
