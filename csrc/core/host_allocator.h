// Where CPU kernels get their scratch. The binding lends them torch's allocator, so running out gives torch's error.
#pragma once

#include <cstddef>

namespace safeops {

struct HostAllocator {
  void* (*allocate)(size_t bytes);  // throws if there is no room
  void (*release)(void* memory);
};

}  // namespace safeops
