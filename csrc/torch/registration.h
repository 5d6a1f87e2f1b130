// Note [Public ops]
//
// Each public function is the dispatcher op `safeops::<name>.checked`, and `.checked_out` if it takes `out`. After
// its own arguments come the two options, and the call site if a compiler traced it. The kernel is composite: it
// applies the argument rules and calls primitives, so autograd, vmap and tracing all see through it.
// torch.export stores these schemas, so an argument is never removed, and a new one needs a default.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <map>

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops {

c10::OperatorHandle define_op(const std::string& schema);
void implement_op(const c10::OperatorHandle& op, c10::DispatchKey key, torch::CppFunction&& kernel);

using Indices = c10::SmallVector<Tensor, 4>;

struct PublicOp {
  const char* name;
  const char* arguments;
  CheckConfig names;
  const char* returns = "Tensor";
  // If set, there is an overload with `out`. The function then takes that last, undefined if it was not given.
  const char* returns_with_out = nullptr;
};

namespace boxing {

// Takes its arguments from the end of the stack, and leaves its results there.
using Body = std::function<void(const CheckConfig&, torch::jit::Stack&)>;
void define(const PublicOp& op, const Body& body);

// None becomes an undefined tensor.
template <class T>
decltype(auto) unbox(const c10::IValue& value) {
  if constexpr (std::is_same_v<T, Tensor>) {
    static const Tensor undefined;
    return value.isNone() ? undefined : value.toTensor();
  } else if constexpr (std::is_same_v<T, Indices>) {
    Indices indices;
    for (const c10::IValue& index : value.toListRef()) indices.push_back(index.toTensor());
    return indices;
  } else if constexpr (std::is_same_v<T, std::optional<std::string_view>>) {
    return value.isNone() ? std::nullopt : T(value.toStringView());
  } else {
    return value.to<T>();
  }
}

}  // namespace boxing

// A public op, for a caller that has its options already: the guard.
struct DefinedOp {
  CheckConfig names;
  boxing::Body body;
  bool takes_out;
};

const std::map<std::string, DefinedOp>& public_ops();

template <class Result, class... Parameters>
bool define_public(const PublicOp& op, Result (*function)(const CheckConfig&, Parameters...)) {
  boxing::define(op, [function](const CheckConfig& check, torch::jit::Stack& stack) {
    constexpr size_t kCount = sizeof...(Parameters);
    const auto call = [&]<size_t... kAt>(std::index_sequence<kAt...>) {
      return function(check, boxing::unbox<std::decay_t<Parameters>>(stack[stack.size() - kCount + kAt])...);
    };
    if constexpr (std::is_void_v<Result>) {
      call(std::make_index_sequence<kCount>());
      torch::jit::drop(stack, kCount);
    } else {
      Result result = call(std::make_index_sequence<kCount>());
      torch::jit::drop(stack, kCount);
      torch::jit::pack(stack, std::move(result));
    }
  });
  return true;
}

}  // namespace safeops::ops
