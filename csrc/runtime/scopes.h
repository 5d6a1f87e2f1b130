// Note [Scopes]
//
// A block with scope="thread" makes a Scope, inside the one that was current before. Which one is current is
// the host's to say: Python keeps it in a context variable, so each thread and each asyncio task has its own, and
// backward carries its caller's to autograd's threads. The host is asked only while some scope is open.
//
// A scope does not own those around it, or tasks that each start the next from inside a block would keep every one.
// The host keeps a scope alive for as long as it is open.
//
// A process-wide collect() makes one too, with no owner. It only tells the calls that were made inside the block from
// those of other threads.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "runtime/options.h"

namespace safeops::runtime {

struct Scope;
using ScopePtr = std::shared_ptr<const Scope>;
using OuterScopes = std::vector<std::weak_ptr<const Scope>>;  // innermost first

struct Scope {
  // Whether it holds of this scope or of one around it. Only those that are open are asked, from the innermost out.
  template <class Predicate>
  bool any_open(const Predicate& holds) const {
    if (is_open && holds(*this)) return true;
    for (const auto& each : outer) {
      if (const ScopePtr scope = each.lock(); scope && scope->is_open && holds(*scope)) return true;
    }
    return false;
  }

  OuterScopes outer;  // those that were open when it was made
  uint64_t id;        // never used again
  uint64_t owner;     // shared by the nested blocks of one thread or task, or 0
  uint64_t task;      // shared by those too, whether or not they have an owner
  Options options;
  bool guards, watches;
  std::atomic<bool> collects;
  std::atomic<bool> is_open{false};
};

// For a scope that is made inside `parent`, which may be null.
SAFEOPS_API OuterScopes open_scopes_from(const ScopePtr& parent);

// Each does nothing the second time.
SAFEOPS_API void open(Scope& scope);
SAFEOPS_API void close(Scope& scope);

// A block may end before those inside it do, and before a task that it started.
SAFEOPS_API ScopePtr innermost_open(ScopePtr scope);
// The innermost open one, or null. It may take the GIL, so the caller holds no lock that Python waits for.
SAFEOPS_API ScopePtr current_scope();

// How many open scopes have an owner. A call where there is none pays for this load alone.
SAFEOPS_API extern std::atomic<int> owned_scopes;
inline bool is_any_scope_owned() { return owned_scopes.load(std::memory_order_relaxed) > 0; }

// The current scope, unless that has no owner.
inline ScopePtr owned_scope() {
  if (!is_any_scope_owned()) return nullptr;
  ScopePtr scope = current_scope();
  return scope && scope->owner != 0 ? scope : nullptr;
}

inline uint64_t current_owner() {
  const ScopePtr scope = owned_scope();
  return scope ? scope->owner : 0;
}

// Whether the current scope, or an open one around it, has this set.
SAFEOPS_API bool is_in_scope_that(bool Scope::* does);

// An op's backward belongs to the owner of its forward, whoever runs it, for as long as that block is open.
class SAFEOPS_API InScopeOfForward {
 public:
  explicit InScopeOfForward(const ScopePtr& forward);
  ~InScopeOfForward();

 private:
  ScopePtr scope_;
  const ScopePtr* outer_ = nullptr;
};

}  // namespace safeops::runtime
