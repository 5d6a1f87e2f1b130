// The CPU half, as the bindings see it.
#pragma once

#include <optional>

#include "core/job.h"
#include "core/tally.h"

namespace safeops::cpu {

// Results never depend on the number of threads.
std::optional<Fault> run(const Job& job);

// "avx2" or "baseline": what the row kernels use on this machine.
const char* instruction_set();

// Asks for huge pages under a fresh output, whose page faults otherwise cost more than the kernel.
void advise_huge_pages(uintptr_t address, size_t bytes);

}  // namespace safeops::cpu
