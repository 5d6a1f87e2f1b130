// See Note [Tasks].
#include "core/tasks.h"
#include "cuda/iterator.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

// A thread owns items that are a grid apart.
template <class Task>
__global__ __launch_bounds__(kThreads, 2) void task_kernel(const __grid_constant__ Task task,
                                                           const __grid_constant__ Sink sink) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  unsigned suspected = 0;
#pragma unroll 1
  for (int64_t item = own_thread(); item < task.items; item += step) suspected |= task.run(item);
  if (!__syncthreads_or(suspected != 0)) return;
#pragma unroll 1
  for (int rank = 0; rank < kFaultKinds; ++rank) {
    const auto kind = static_cast<FaultKind>(rank);
    report(sink, kind, suspected >> rank & 1, [&](FaultRecord& tally) {
#pragma unroll 1
      for (int64_t item = own_thread(); item < task.items; item += step) task.tally(kind, item, tally);
    });
  }
}

template <class Task>
void start_task(const Task& task, const Job&, const Launch& launch) {
  start(task_kernel<Task>, launch, task.items, 1, task, launch.sink);
}

// Its scan of the values is needed only before a write that a fault must stop.
void start_task(Subscripts task, const Job& job, const Launch& launch) {
  if (!job.scans_first) task.values.units = 0;
  if (task.values.units > 0) task.values = vectorize_widest(task.values);
  task.items = std::max(task.count, task.values.units);
  start_task<Subscripts>(task, job, launch);
}

}  // namespace

void run_task(const Job& job, const Launch& launch) {
  std::visit([&](const auto* task) { start_task(*task, job, launch); }, job.task);
}

}  // namespace safeops::cuda
