#include "cpu/platform.h"

#include <atomic>
#include <cstdlib>
#include <exception>
#include <string_view>

#include "cpu/api.h"

#if defined(__linux__)
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace safeops::cpu {
namespace {

constexpr int64_t kBytesPerTask = 128 << 10;

ThreadPool thread_pool{};

bool environment_says(const char* name, std::string_view value) {
  const char* setting = std::getenv(name);
  return setting != nullptr && setting == value;
}

}  // namespace

void use_thread_pool(const ThreadPool& pool) { thread_pool = pool; }

int64_t task_count(int64_t bytes) {
  if (bytes < 2 * kBytesPerTask || thread_pool.size == nullptr) return 1;
  return std::clamp<int64_t>(thread_pool.size(), 1, bytes / kBytesPerTask);
}

void run_tasks(int64_t tasks, void (*range)(int64_t, int64_t, void*), void* body) {
  // The pool is behind a C interface, which would turn an exception into a status.
  std::exception_ptr failure;
  std::atomic<bool> has_failed{false};
  auto catching = [&](int64_t begin, int64_t end) {
    try {
      range(begin, end, body);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };
  thread_pool.run(
      tasks, [](int64_t begin, int64_t end, void* erased) { (*static_cast<decltype(catching)*>(erased))(begin, end); },
      &catching);
  if (failure) std::rethrow_exception(failure);
}

bool has_avx2() {
#if defined(__x86_64__)
  // ATEN_CPU_CAPABILITY=default holds torch's own kernels to the baseline too.
  static const bool has = __builtin_cpu_supports("avx2") && !environment_says("ATEN_CPU_CAPABILITY", "default");
  return has;
#else
  return false;
#endif
}

bool has_avx512() {
#if defined(__x86_64__)
  static const bool has = has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                          !environment_says("ATEN_CPU_CAPABILITY", "avx2");
  return has;
#else
  return false;
#endif
}

const char* instruction_set() { return has_avx512() ? "avx512" : has_avx2() ? "avx2" : "baseline"; }

void advise_huge_pages([[maybe_unused]] uintptr_t address, [[maybe_unused]] size_t bytes) {
  static const bool is_refused = environment_says("SAFEOPS_HUGE_PAGES", "0");
  if (is_refused) return;
#if defined(MADV_HUGEPAGE)
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t begin = (address + page - 1) / page * page, end = (address + bytes) / page * page;
  // Only advice: a kernel without huge pages refuses it, and nothing changes.
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace safeops::cpu
