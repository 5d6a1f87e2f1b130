// The CPU half, as the runtime sees it.
#pragma once

#include <optional>

#include "core/census.h"
#include "core/fault_record.h"
#include "core/host_allocator.h"
#include "core/job.h"
#include "core/thread_pool.h"

namespace safeops::cpu {

// Results never depend on the number of threads.
std::optional<Fault> run(const Job& job);
Census take_census(const CensusJob& job);

// Until this is called, every job runs on its caller's thread.
void use_thread_pool(const ThreadPool& pool);
// This must be called before the first job.
void use_host_allocator(const HostAllocator& allocator);

// "avx512", "avx2" or "baseline": the widest that the kernels use on this machine.
const char* instruction_set();

// Asks for huge pages under a fresh output, whose page faults otherwise cost more than the kernel.
void advise_huge_pages(uintptr_t address, size_t bytes);

}  // namespace safeops::cpu
