// Picks the kernels for a job, and the way that its faults come back.
#include "cuda/channel.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

bool needs_claims(const Job& job) {
  return job.problem.units > 0 && job.action == Action::kAssign && job.is_ordered && claims_bytes(job.problem) > 0;
}

bool needs_sort(const Job& job) {
  if (job.problem.units == 0) return false;
  // The order of integers never shows. That of floats does, if only in which zero is the larger.
  const bool order_matters = job.is_ordered && float_format(job.dtype).bits > 0;
  switch (job.action) {
    case Action::kAssign: return job.is_ordered && !needs_claims(job);
    case Action::kSum: return order_matters || !has_atomic_add(job.dtype);
    case Action::kMax:
    case Action::kMin:
      return order_matters || !has_atomic_extreme(job) ||
             row_width(job.problem) * job.problem.element_size >= tuning().sorted_extreme_bytes;
    default: return reduces(job.action);
  }
}

void enqueue(const Job& job, Launch launch, char* workspace) {
  if (job.scans_first) {
    scan(job.problem, launch);
    launch.sink.follows_scan = true;
  }
  if (needs_sort(job)) return scatter_sorted(job, launch, workspace);
  switch (job.action) {
    case Action::kScan: return scan(job.problem, launch);
    case Action::kGather: return gather(job.problem, launch);
    case Action::kSanitize: return sanitize(job, launch);
    case Action::kBag: return reduce_bags(job, launch);
    case Action::kAssign:
      return assign(job.problem, needs_claims(job) ? claim_rows(job.problem, launch, workspace) : Claims{}, launch);
    case Action::kSum: return add_atomically(job, launch);
    default: return keep_extremes_atomically(job, launch);  // a product is always sorted
  }
}

// A misaligned access would end the context. Torch never allocates such a tensor, but can wrap one.
void require_alignment(const Job& job) {
  const Problem& problem = job.problem;
  const auto is_aligned = [](const char* pointer, int size) {
    return reinterpret_cast<uintptr_t>(pointer) % size == 0;
  };
  bool holds = problem.is_reordered || is_aligned(problem.table, problem.element_size);
  for (const char* values : {static_cast<const char*>(problem.dense), job.bags.scales})
    holds &= is_aligned(values, problem.element_size);
  for (const IndexArray& indices : {problem.index, job.bags.offsets})
    holds &= is_aligned(indices.data, indices.is_64_bit ? 8 : 4);
  require(holds, "a CUDA tensor is not aligned to the size of its elements");
}

}  // namespace

bool is_capturing(const Queue& queue) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(queue.stream), &status), "asking about the stream");
  return status != cudaStreamCaptureStatusNone;
}

size_t workspace_bytes(const Job& job) {
  return needs_sort(job) ? sorted_workspace_bytes(job) : needs_claims(job) ? claims_bytes(job.problem) : 0;
}

std::optional<Fault> run(const Job& job, const Queue& queue, const Route& route, char* workspace) {
  if (job.is_empty()) return std::nullopt;
  require_alignment(job);
  Channel& channel = Channel::of(queue.device);
  const auto stream = static_cast<cudaStream_t>(queue.stream);
  const Channel::Enqueue kernels = [&](Launch launch) { enqueue(job, launch, workspace); };
  if (!job.problem.checks_anything()) {
    channel.run_unchecked(stream, kernels);
  } else if (route.context == 0) {
    return channel.run_and_wait(stream, kernels);
  } else {
    channel.run_deferred(stream, route, kernels);
  }
  return std::nullopt;
}

}  // namespace safeops::cuda
