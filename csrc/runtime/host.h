// What the runtime needs from the program around it, and the facts that it gives in return.
#pragma once

#include <functional>

#include "core/gpu.h"
#include "core/host_allocator.h"
#include "core/thread_pool.h"
#include "runtime/scopes.h"
#include "runtime/text.h"

namespace safeops::runtime {

// A fault on its way to Python, with the JSON that explains it.
struct Report {
  Fault fault;
  Destination destination;
  std::string site;
  std::string operands;  // empty if they were forgotten before the launch ran
};

// Whether anyone would ask for a fault later.
enum class Deferral { kNever, kToBlocks, kAllowed };

// The interpreter. On a clean call the runtime asks only what the host keeps in a cache.
class Host {
 public:
  virtual ~Host() = default;

  // Also makes optimizer steps look for faults from now on.
  virtual Deferral prepare_to_defer() = 0;
  // The running call's line and module, as JSON. `traced` is what a compiler noted of them. The answer may come from
  // a cache if there is a `table_size`, which stands for the module's shapes.
  virtual Text locate(const Text& traced, std::optional<int64_t> table_size) = 0;
  // The innermost open one of this thread or task, or else of the backward that it is running.
  virtual ScopePtr current_scope() = 0;
  // Throws if the destination is kRaise.
  virtual void deliver(const Report& report) = 0;
  // Some device has set its host flag.
  virtual void collect_flagged() = 0;
};

// A GPU, and the framework's streams on it.
struct Accelerator {
  const Gpu* gpu;
  // Runs `body` with the device current, on its current stream.
  void (*on_device)(int device, const std::function<void(const Stream&)>& body);
  // Only the simulator has this: the device that tensors in host memory count as being on.
  int (*device_of_host_memory)();
};

// Each must be called before the first launch, with what is never freed.
SAFEOPS_API void use_host(Host& host);
SAFEOPS_API void use_thread_pool(const ThreadPool& pool);
SAFEOPS_API void use_host_allocator(const HostAllocator& allocator);
SAFEOPS_API const Accelerator* exchange_accelerator(const Accelerator* accelerator);
SAFEOPS_API Host& host();
const Accelerator& accelerator();
// Then a tensor in host memory cannot be read without a wait either.
SAFEOPS_API bool is_simulating();

SAFEOPS_API const Gpu& own_gpu();

// Asks for huge pages under a fresh output, whose page faults otherwise cost more than the kernel.
SAFEOPS_API void advise_huge_pages(void* data, size_t bytes);

struct BuildInfo {
  const char* cuda_version;  // empty in a CPU-only build
  const char* cuda_architectures;
  const char* compiler_version;
  const char* instruction_set;
};
SAFEOPS_API BuildInfo build_info();

}  // namespace safeops::runtime
