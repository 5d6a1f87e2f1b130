// The threads that CPU kernels run on. The binding lends them torch's.
#pragma once

#include <cstdint>

namespace safeops {

struct ThreadPool {
  int (*size)();
  // Covers [0, tasks) with calls of `range`, and returns when all have.
  void (*run)(int64_t tasks, void (*range)(int64_t begin, int64_t end, void* body), void* body);
};

}  // namespace safeops
