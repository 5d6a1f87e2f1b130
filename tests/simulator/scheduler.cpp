// Runs one block at a time, its threads as fibers that switch at collectives and atomics.
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

#include "simulator.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
// The linker's bounds of every __shared__ variable.
extern "C" char __start_sim_shared[], __stop_sim_shared[];

namespace sim {
namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;

struct Fiber {
  ucontext_t context;
  Actor actor;
};

// Threads that wait for each other: a warp at a collective, or a block at a barrier.
struct Meeting {
  int line = 0;
  std::vector<int> waiting;
};

struct Warp {
  Meeting meeting;
  // By turns, since a fast lane may offer its next value before a slow one has read the last.
  uint64_t values[2][32];
  int turn = 0;
};

alignas(64) char stacks[kMaxThreads][kStackBytes];
Fiber fibers[kMaxThreads];
ucontext_t scheduler;
std::mt19937_64 randomness(1);
const std::function<void()>* kernel_body = nullptr;
std::string failure;
std::vector<int> runnable;
std::vector<Warp> warps;
Meeting block_meeting;
bool block_votes[2];  // by turns, like a warp's values
int finished;

// Hides the simulator's own accesses from the race detector.
struct Unobserved {
  const Actor* actor = std::exchange(observed, nullptr);
  ~Unobserved() { observed = actor; }
};

void switch_to_scheduler() { swapcontext(&fibers[threadIdx.x].context, &scheduler); }

void thread_main() {
  observed = &fibers[threadIdx.x].actor;
  (*kernel_body)();
  observed = nullptr;
  ++finished;
}

// Returns true in the last thread to arrive.
bool meet(Meeting& meeting, size_t members, int line) {
  if (!meeting.waiting.empty() && meeting.line != line) fail("divergent collective: lanes wait on different lines");
  meeting.line = line;
  if (meeting.waiting.size() + 1 < members) {
    meeting.waiting.push_back(threadIdx.x);
    switch_to_scheduler();
    return false;
  }
  runnable.insert(runnable.end(), meeting.waiting.begin(), meeting.waiting.end());
  meeting.waiting.clear();
  return true;
}

void prepare(int thread) {
  Fiber& fiber = fibers[thread];
  if (fiber.context.uc_link == nullptr) getcontext(&fiber.context);
  fiber.context.uc_stack = {stacks[thread], 0, kStackBytes};
  fiber.context.uc_link = &scheduler;
  fiber.actor = {blockIdx.x, thread, 0};
  makecontext(&fiber.context, thread_main, 0);
}

void run_block(int threads) {
  warps.assign(threads / 32, {});
  block_meeting = {};
  block_votes[0] = false;
  std::memset(__start_sim_shared, 0xab, __stop_sim_shared - __start_sim_shared);
  forget_shared_accesses();
  finished = 0;
  runnable.resize(threads);
  std::iota(runnable.begin(), runnable.end(), 0);
  for (const int thread : runnable) prepare(thread);
  while (!runnable.empty() && failure.empty()) {
    std::swap(runnable[randomness() % runnable.size()], runnable.back());
    threadIdx = {static_cast<unsigned>(runnable.back()), 0, 0};
    runnable.pop_back();
    swapcontext(&scheduler, &fibers[threadIdx.x].context);
  }
  if (failure.empty() && finished < threads) failure = "missing lane: some threads wait for one that never comes";
}

}  // namespace

const Actor* observed = nullptr;

void seed(uint64_t value) { randomness.seed(value); }

bool is_shared_memory(const void* address) { return address >= __start_sim_shared && address < __stop_sim_shared; }

bool is_on_fiber_stack(const void* address) { return address >= stacks && address < stacks + kMaxThreads; }

std::string run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  if (threads % 32 != 0) return "the simulator models whole warps only";
  gridDim = dim3(blocks);
  blockDim = dim3(threads);
  kernel_body = &kernel;
  forget_accesses();
  std::vector<unsigned> order(blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), randomness);
  for (const unsigned block : order) {
    blockIdx = {block, 0, 0};
    if (failure.empty()) run_block(threads);
  }
  kernel_body = nullptr;
  return std::exchange(failure, "");
}

void fail(const char* message) {
  observed = nullptr;
  if (kernel_body != nullptr) {
    failure = message;
    switch_to_scheduler();
  }
  std::fprintf(stderr, "simulator: %s\n", message);
  std::abort();
}

const uint64_t* exchange(unsigned mask, uint64_t value, int line) {
  const Unobserved hidden;
  if (mask != 0xffffffffu) fail("the simulator models whole-warp collectives only");
  Warp& warp = warps[threadIdx.x / 32];
  uint64_t* values = warp.values[warp.turn];
  values[threadIdx.x % 32] = value;
  if (meet(warp.meeting, 32, line)) warp.turn ^= 1;
  return values;
}

bool barrier(bool vote, int line) {
  const Unobserved hidden;
  int& passed = fibers[threadIdx.x].actor.barriers_passed;
  block_votes[passed % 2] |= vote;
  if (meet(block_meeting, blockDim.x, line)) block_votes[(passed + 1) % 2] = false;
  return block_votes[passed++ % 2];
}

void before_atomic(const void* address, size_t bytes) {
  {
    const Unobserved hidden;
    if (is_mapped_host_memory(address)) fail("atomic on host memory");
    note_atomic(address);
    if (randomness() % 4 == 0) {
      runnable.push_back(threadIdx.x);
      switch_to_scheduler();
    }
  }
  note_access(address, bytes, true, true);
}

}  // namespace sim

// -fsanitize=alignment calls this in the builds that have no sanitizer runtime of their own.
#if !defined(__SANITIZE_ADDRESS__)
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { sim::fail("misaligned address"); }
#endif
