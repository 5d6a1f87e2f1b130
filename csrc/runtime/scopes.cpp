#include "runtime/scopes.h"

#include <utility>

#include "runtime/slots.h"

namespace safeops::runtime {

std::atomic<int> owned_scopes{0};

namespace {

std::atomic<int> open_scopes{0};
thread_local const ScopePtr* of_forward = nullptr;

void count(const Scope& scope, int change) {
  open_scopes += change;
  if (scope.owner != 0) owned_scopes += change;
}

}  // namespace

OuterScopes open_scopes_from(const ScopePtr& parent) {
  if (!parent) return {};
  OuterScopes scopes{parent};
  for (const auto& each : parent->outer) {
    if (const ScopePtr scope = each.lock(); scope && scope->is_open) scopes.push_back(each);
  }
  return scopes;
}

void open(Scope& scope) {
  lend_slots(scope.id);
  if (!scope.is_open.exchange(true)) count(scope, 1);
}

void close(Scope& scope) {
  if (scope.is_open.exchange(false)) count(scope, -1);
}

ScopePtr innermost_open(ScopePtr scope) {
  if (!scope || scope->is_open) return scope;
  for (const auto& each : scope->outer) {
    if (ScopePtr outer = each.lock(); outer && outer->is_open) return outer;
  }
  return nullptr;
}

ScopePtr current_scope() {
  if (open_scopes == 0) return nullptr;
  return of_forward ? innermost_open(*of_forward) : host().current_scope();
}

bool is_in_scope_that(bool Scope::* does) {
  const ScopePtr innermost = owned_scope();
  return innermost && innermost->any_open([&](const Scope& scope) { return scope.*does; });
}

InScopeOfForward::InScopeOfForward(const ScopePtr& forward) : scope_(innermost_open(forward)) {
  if (scope_ && (scope_->owner == 0 || scope_->owner == current_owner())) scope_ = nullptr;
  if (scope_) outer_ = std::exchange(of_forward, &scope_);
}

InScopeOfForward::~InScopeOfForward() {
  if (scope_) of_forward = outer_;
}

}  // namespace safeops::runtime
