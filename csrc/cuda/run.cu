// Picks the kernels for a job, and the way that its faults come back.
#include "core/counts.h"
#include "cuda/census.cuh"
#include "cuda/error_buffer.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

bool needs_last_writers(const Job& job) {
  return job.problem.units > 0 && job.action == Action::kAssign && job.is_ordered &&
         last_writers_bytes(job.problem) > 0;
}

bool needs_sort(const Job& job) {
  if (job.problem.units == 0) return false;
  if (job.action == Action::kAssign) return job.is_ordered && !needs_last_writers(job);
  // The order of integers never shows. That of floats does, if only in which zero is the larger.
  const bool order_matters = job.is_ordered && float_format(job.dtype).bits > 0;
  return reduces(job.action) && (order_matters || !can_swap(job.problem));
}

void reduce(const Job& job, const Launch& launch, char* workspace) {
  if (job.starts_afresh) {
    Problem unchecked = job.problem;
    unchecked.reports_indices = false;
    fill(unchecked, identity_of(job), launch);
  }
  if (needs_sort(job)) {
    scatter_sorted(job, launch, workspace);
  } else {
    job.action == Action::kSum&& has_atomic_add(job.dtype) ? add_atomically(job, launch)
                                                           : reduce_by_swapping(job, launch);
  }
  if (job.divisor != Divisor::kNone) divide_by_counts(job, launch, workspace);  // which the sort has done with
  if (job.args.data) find_args(job, launch);
}

void start_kernels(const Job& job, Launch launch, bool is_conditional, char* workspace) {
  if (job.action == Action::kTask) return run_task(job, launch);
  if (job.scans_first) scan(job.problem, launch);
  launch.sink.follows_scan = job.scans_first || is_conditional;
  switch (job.action) {
    case Action::kScan: return scan(job.problem, launch);
    case Action::kGather: return gather(job.problem, launch);
    case Action::kSpread: return spread(job, launch);
    case Action::kSanitize: return sanitize(job, launch);
    case Action::kBag: return reduce_bags(job, launch);
    case Action::kDivide: return divide(job, launch);
    case Action::kLoss: return compute_loss(job, launch, workspace);
    case Action::kFill: return fill(job.problem, job.constant, launch);
    case Action::kAssign:
      if (needs_sort(job)) return scatter_sorted(job, launch, workspace);
      return assign(job.problem,
                    needs_last_writers(job) ? find_last_writers(job.problem, launch, workspace) : LastWriters{},
                    launch);
    default: return reduce(job, launch, workspace);
  }
}

cudaStream_t handle_of(const Stream& stream) { return static_cast<cudaStream_t>(stream.handle); }

class CudaGpu final : public Gpu {
  void open(int device) const override { ErrorBuffer::of(device); }

  int architecture(int device) const override { return ErrorBuffer::of(device).architecture(); }

  bool is_capturing(const Stream& stream) const override {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(handle_of(stream), &status), "asking about the stream");
    return status != cudaStreamCaptureStatusNone;
  }

  size_t workspace_bytes(const Job& job) const override {
    if (job.action == Action::kLoss) return loss_workspace_bytes(*job.loss);
    const size_t to_count = reduces(job.action) && job.divisor != Divisor::kNone ? counts_bytes(job) : 0;
    return std::max(to_count, needs_sort(job)           ? sorted_workspace_bytes(job)
                              : needs_last_writers(job) ? last_writers_bytes(job.problem)
                                                        : 0);
  }

  void enqueue(const Job& job, const Stream& stream, const Slot& slot, char* workspace) const override {
    if (job.is_empty()) return;
    const auto kernels = [&](Launch launch) { start_kernels(job, launch, slot.is_conditional, workspace); };
    ErrorBuffer::of(stream.device).run(handle_of(stream), slot, std::cref(kernels));
  }

  int borrow_slot(int device) const override { return ErrorBuffer::of(device).borrow(); }

  std::optional<Fault> wait(const Stream& stream, int borrowed_slot) const override {
    return ErrorBuffer::of(stream.device).wait(handle_of(stream), borrowed_slot);
  }

  std::vector<int> deferring_devices(bool only_flagged) const override {
    return ErrorBuffer::deferring_devices(only_flagged);
  }

  std::vector<Fault> drain(const Stream& stream) const override {
    return ErrorBuffer::of(stream.device).drain(handle_of(stream));
  }

  void queue_census(const CensusJob& job, const Stream& stream, int slot) const override {
    const auto kernel = [&](Launch launch) { cuda::queue_census(job, launch, stream.device, slot); };
    ErrorBuffer::of(stream.device).run_unawaited(handle_of(stream), std::cref(kernel));
  }

  std::vector<Census> read_censuses(const Stream& stream, int count) const override {
    ErrorBuffer::of(stream.device).wait_for_launches();
    return cuda::read_censuses(handle_of(stream), stream.device, count);
  }
};

}  // namespace

const Gpu& gpu() {
  static const auto* const device = new CudaGpu;  // never freed: a daemon thread may use it during exit
  return *device;
}

}  // namespace safeops::cuda
