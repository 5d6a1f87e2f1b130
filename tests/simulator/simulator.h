// A small CUDA simulator: g++ compiles the unchanged .cu files against intrinsics.h, and this runs
// them. docs/testing.md says what it can and cannot show.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <functional>
#include <string>

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace sim {

// --- For kernels (scheduler.cpp) ---

// Runs a grid, each thread a fiber, in a seeded random order. Returns what went wrong, if anything.
std::string run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
void seed(uint64_t value);
// Ends the grid. Outside a kernel, it ends the process.
[[noreturn]] void fail(const char* message);
// Waits for all lanes of the warp at the same `line`, and returns the 32 values that they gave.
const uint64_t* exchange(unsigned mask, uint64_t value, int line);
// Waits for the whole block, and returns whether any thread's vote was true.
bool barrier(bool vote, int line);
// Lets other threads run first, and tells the race detector.
void before_atomic(const void* address, size_t bytes);

// --- The race detector (races.cpp), which sees the code built with -fsanitize=thread ---

struct Actor {
  int64_t block;
  int thread;
  int barriers_passed;
};
// Null while the simulator's own code runs.
extern const Actor* observed;
void note_access(const void* address, size_t bytes, bool writes, bool is_atomic);
void forget_accesses();
void forget_shared_accesses();
bool is_shared_memory(const void* address);
bool is_on_fiber_stack(const void* address);

// --- What ran (profile.cpp), so that a test can prove which path it took ---

void note_launch(const void* kernel, unsigned blocks);
void note_atomic(const void* address);

// --- The runtime (runtime.cpp) ---

inline constexpr int kDevices = 2;  // device 0 is an sm_80, device 1 an sm_90
inline constexpr int kStreamsPerDevice = 4;

cudaError_t enqueue_kernel(const cudaLaunchConfig_t& config, size_t parameter_bytes, std::function<void()> kernel);
cudaError_t symbol_address(void** address, const void* symbol, size_t bytes);
bool is_mapped_host_memory(const void* address);
cudaStream_t stream(int device, int number);
// Destroys a stream, which goes on with its work, and makes a new one with the same handle.
void replace_stream(int device, int number);
// The next kernel does nothing.
void skip_next_launch();
// Stands for what another thread does between the next copy and whatever follows it.
void after_next_copy(std::function<void()> hook);

}  // namespace sim

// Controls, in C so that Python can call them too.
extern "C" {
#pragma GCC visibility push(default)
// By default a kernel runs at its launch, since stock CPU ops read its output at once; only what
// it tells the host is late. While held, kernels too wait for a synchronisation.
void sim_hold(bool holds);
// Lets the devices catch up, as time would: no runtime call is counted.
void sim_progress();
// Calls so far of a runtime function, such as "cudaStreamSynchronize".
int64_t sim_count(const char* function);
// Makes the launch after the next `launches` fail.
void sim_fail_launch_after(int launches);
// Sends this thread a signal inside the next synchronisation, which goes on, as a real one does.
void sim_signal_in_next_wait(int signal);
void sim_begin_capture(int device, int stream);
int sim_end_capture(int device, int stream);
void sim_replay(int graph, int device, int stream);
// Forgets the last profile, and starts one or not.
void sim_profile(bool is_on);
// The kernel of one launch, as an offset in this library, and its grid. False past the last.
bool sim_profiled_launch(size_t number, int64_t* offset, int64_t* blocks);
int64_t sim_profiled_atomics();
int64_t sim_profiled_atomics_on_the_busiest_address();
// Takes what SAFEOPS_CUDA_TUNING does. Returns why not, or null.
const char* sim_tune(const char* changes);
#pragma GCC visibility pop
}
