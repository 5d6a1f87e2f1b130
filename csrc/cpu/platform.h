// Threads and vector instructions.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

namespace safeops::cpu {

// How many of torch's threads are worth waking to move this many bytes.
int64_t task_count(int64_t bytes);

void run_tasks(int64_t tasks, void (*range)(int64_t begin, int64_t end, void* body), void* body);

// Runs body(0) to body(tasks - 1) on torch's thread pool. If any throws, so does this, once all have ended.
template <class Body>
void parallel(int64_t tasks, Body body) {
  if (tasks == 1) return body(0);
  const auto range = [](int64_t begin, int64_t end, void* erased) {
    for (int64_t task = begin; task < end; ++task) (*static_cast<Body*>(erased))(task);
  };
  run_tasks(tasks, range, &body);
}

// Where part `task` of `tasks` even parts of [0, total) begins.
inline int64_t split_point(int64_t total, int64_t task, int64_t tasks) {
  return total / tasks * task + std::min(task, total % tasks);
}

bool has_avx2();
bool has_avx512();

// Compiles `body` once for each instruction set, and runs the best that this machine has. The
// wider code exists only inlined in here, so the linker can never hand it to another caller.
#if defined(__x86_64__)
template <class Body>
__attribute__((target("avx2"), flatten)) auto with_avx2(const Body& body) {
  return body();
}

template <class Body>
__attribute__((target("avx512f,avx512bw,avx512vl"), flatten)) auto with_avx512(const Body& body) {
  return body();
}
#endif

template <class Body>
__attribute__((flatten)) auto with_simd(const Body& body) {
#if defined(__x86_64__)
  if (has_avx2()) return with_avx2(body);
#endif
  return body();
}

template <class T, int kBytes>
struct VectorType {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes>
using Vector = typename VectorType<T, kBytes>::type;

// For the few loops that wider vectors speed up, since they then keep more cache lines in flight.
// Calls body(bytes of a vector), with 64 only for rows of at least that many.
template <class Body>
auto with_widest_vectors([[maybe_unused]] int64_t row_bytes, const Body& body) {
#if defined(__x86_64__)
  if (row_bytes >= 64 && has_avx512()) return with_avx512([&] { return body(std::integral_constant<int, 64>{}); });
#endif
  return with_simd([&] { return body(std::integral_constant<int, 32>{}); });
}

}  // namespace safeops::cpu
