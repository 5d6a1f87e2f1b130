// Memory that a kernel needs in proportion to its input. It must all be taken before the first write, so that running
// out leaves the table as it was.
#pragma once

#include <memory>
#include <vector>

namespace safeops::cpu {

void* allocate_scratch(size_t bytes);

struct ReleaseScratch {
  void operator()(void* memory) const;
};

template <class T>
using Scratch = std::unique_ptr<T[], ReleaseScratch>;

// Its elements are not initialised.
template <class T>
Scratch<T> new_scratch(size_t count) {
  return Scratch<T>(static_cast<T*>(allocate_scratch(count * sizeof(T))));
}

template <class T>
struct ScratchAllocator {
  using value_type = T;

  T* allocate(size_t count) { return new_scratch<T>(count).release(); }
  void deallocate(T* memory, size_t) { ReleaseScratch()(memory); }
  bool operator==(const ScratchAllocator&) const { return true; }
  bool operator!=(const ScratchAllocator&) const { return false; }
};

template <class T>
using ScratchVector = std::vector<T, ScratchAllocator<T>>;

}  // namespace safeops::cpu
