#include "cpu/scratch.h"

#include "cpu/api.h"

namespace safeops::cpu {
namespace {

constexpr size_t kBytesForHugePages = 4 << 20;

HostAllocator host_allocator{};

}  // namespace

void use_host_allocator(const HostAllocator& allocator) { host_allocator = allocator; }

void* allocate_scratch(size_t bytes) {
  void* const memory = host_allocator.allocate(bytes);
  if (bytes >= kBytesForHugePages) advise_huge_pages(reinterpret_cast<uintptr_t>(memory), bytes);
  return memory;
}

void ReleaseScratch::operator()(void* memory) const { host_allocator.release(memory); }

}  // namespace safeops::cpu
