#include "runtime/host.h"

#include "cpu/api.h"

namespace safeops::runtime {
namespace {

Host* current_host = nullptr;
std::atomic<const Accelerator*> current_accelerator{nullptr};

}  // namespace

void use_host(Host& host) { current_host = &host; }
Host& host() { return *current_host; }

const Accelerator* exchange_accelerator(const Accelerator* accelerator) {
  return current_accelerator.exchange(accelerator);
}
const Accelerator& accelerator() { return *current_accelerator; }
bool is_simulating() { return accelerator().device_of_host_memory != nullptr; }
const Gpu& own_gpu() { return cuda::gpu(); }

void use_thread_pool(const ThreadPool& pool) { cpu::use_thread_pool(pool); }
void use_host_allocator(const HostAllocator& allocator) { cpu::use_host_allocator(allocator); }
void advise_huge_pages(void* data, size_t bytes) { cpu::advise_huge_pages(reinterpret_cast<uintptr_t>(data), bytes); }

}  // namespace safeops::runtime
