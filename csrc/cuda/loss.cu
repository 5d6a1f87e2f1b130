// nll_loss. Sums are kept in float32 or wider, in an order that depends only on the number of labels.
#include "core/loss.h"
#include "cuda/kernels.cuh"
#include "cuda/report.cuh"

namespace safeops::cuda {
namespace {

constexpr int64_t kLabelsPerBlock = 8 * kInFlight * kThreads;
constexpr int64_t kMostBlocks = 1024;

template <class W>
struct Partial {
  W loss, weight;
  W has_label;

  __device__ __forceinline__ void merge(const Partial& other) {
    loss += other.loss;
    weight += other.weight;
    if (other.has_label != 0) has_label = 1;
  }
};

// Room for the widest sums. One array serves every instantiation.
__device__ __forceinline__ void* shared_partials() {
  __shared__ Partial<double> partials[kThreads / kLanes];
  return partials;
}

// Every thread of the block must call this. The first gets the sum.
template <class W>
__device__ __forceinline__ Partial<W> block_sum(Partial<W> own) {
  auto* const of_warps = static_cast<Partial<W>*>(shared_partials());
  for (int distance = kLanes / 2; distance > 0; distance /= 2) own.merge(from_lane(own, own_lane() ^ distance));
  if (own_lane() == 0) of_warps[threadIdx.x / kLanes] = own;
  __syncthreads();  // every warp's sum is written before any is read
  for (int warp = 1; threadIdx.x == 0 && warp < kThreads / kLanes; ++warp) own.merge(of_warps[warp]);
  return own;
}

// For one thread. The mean of no labels is NaN, and no fault.
template <class T>
__device__ __forceinline__ void finish(const Loss& loss, const Partial<Wide<T>>& total, const Sink& sink) {
  const T result = narrow<T>(loss.kind == Loss::kMean ? total.loss / total.weight : total.loss);
  store_whole(loss.out, result);
  if (loss.total_weight) store_whole(loss.total_weight, narrow<T>(total.weight));
  if (total.has_label == 0 || !loss.finite.rejects(result)) return;
  FaultRecord tally;
  tally.add({0, 0, bits_of(result)});
  commit(sink, kBadValue, tally);
}

// A thread owns labels that are a grid apart. With more than one block, each leaves its sum in `partials`.
template <class T>
__global__ __launch_bounds__(kThreads, 2) void loss_kernel(const __grid_constant__ Loss loss,
                                                           Partial<Wide<T>>* partials,
                                                           const __grid_constant__ Sink sink) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  const auto label_at = [&](int64_t item) { return load<int64_t>(loss.labels + 8 * item); };
  Partial<Wide<T>> own{};
  bool bad_label = false;
  uint64_t seen = 0;
#pragma unroll 1
  for (int64_t first = own_thread(); first < loss.count; first += kInFlight * step) {
    int64_t labels[kInFlight];
    T picked[kInFlight], weights[kInFlight];
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      labels[slot] = first + slot * step < loss.count ? label_at(first + slot * step) : loss.rule.skipped;
    }
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      const int64_t item = first + slot * step, sample = loss.by_places.divide(item), label = labels[slot];
      const int64_t offset = sample * loss.sample_stride + (item - sample * loss.places) * loss.place_stride;
      const bool counts = loss.rule.selects(label);
      picked[slot] = counts ? load_whole<T>(loss.log_probabilities + offset + label * loss.class_stride) : T{};
      weights[slot] = counts && loss.weights ? load_whole<T>(loss.weights + label * sizeof(T)) : narrow<T>(counts);
    }
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      const int64_t item = first + slot * step;
      if (item >= loss.count) continue;
      const bool counts = loss.rule.selects(labels[slot]);
      const Wide<T> weight = widen(weights[slot]), term = counts ? -weight * widen(picked[slot]) : 0;
      bad_label |= loss.rule.offends(labels[slot]);
      own.merge({term, weight, static_cast<Wide<T>>(counts)});
      const int64_t sanitized = counts ? labels[slot] : loss.rule.skipped;  // as a reference, it would need a stack
      if (loss.sanitized) store_whole(loss.sanitized + 8 * item, sanitized);
      if (loss.kind != Loss::kEach) continue;
      seen |= loss.finite.marks(narrow<T>(term));
      store_whole(loss.out + item * sizeof(T), narrow<T>(term));
    }
  }

  report(sink, kBadIndex, bad_label && loss.reports, [&](FaultRecord& tally) {
#pragma unroll 1
    for (int64_t item = own_thread(); item < loss.count; item += step) {
      if (loss.rule.offends(label_at(item))) tally.add({item, label_at(item), {0, 0}});
    }
  });
  if (loss.kind == Loss::kEach) {
    return report(sink, kBadValue, loss.finite.fails(seen), [&](FaultRecord& tally) {
#pragma unroll 1
      for (int64_t item = own_thread(); item < loss.count; item += step) {
        const Bits term = load_bits(loss.out + item * sizeof(T), sizeof(T));
        if (loss.finite.rejects(term)) tally.add({item, 0, term});
      }
    });
  }
  own = block_sum(own);
  if (threadIdx.x != 0) return;
  if (gridDim.x == 1) return finish<T>(loss, own, sink);
  partials[blockIdx.x] = own;
}

// One block.
template <class T>
__global__ __launch_bounds__(kThreads) void finish_loss_kernel(const __grid_constant__ Loss loss,
                                                               const Partial<Wide<T>>* partials, const int count,
                                                               const __grid_constant__ Sink sink) {
  Partial<Wide<T>> own{};
  for (int block = threadIdx.x; block < count; block += kThreads) own.merge(partials[block]);
  own = block_sum(own);
  if (threadIdx.x == 0) finish<T>(loss, own, sink);
}

int64_t blocks_of(const Loss& loss) {
  const bool is_one_enough = loss.kind != Loss::kEach && loss.count <= kLabelsPerBlock;
  return is_one_enough ? 1 : std::min(ceil_div(loss.count, kInFlight * kThreads), kMostBlocks);
}

}  // namespace

size_t loss_workspace_bytes(const Loss& loss) {
  return loss.kind != Loss::kEach && blocks_of(loss) > 1 ? blocks_of(loss) * sizeof(Partial<double>) : 0;
}

void compute_loss(const Job& job, const Launch& launch, char* workspace) {
  const Loss& loss = *job.loss;
  with_number(job.dtype, [&](auto number) {
    using T = typename decltype(number)::type;
    if constexpr (std::is_floating_point_v<Wide<T>>) {
      auto* const partials = reinterpret_cast<Partial<Wide<T>>*>(workspace);
      start_blocks(loss_kernel<T>, launch, blocks_of(loss), loss, partials, launch.sink);
      if (loss_workspace_bytes(loss) == 0) return;
      start_blocks(finish_loss_kernel<T>, launch, 1, loss, partials, static_cast<int>(blocks_of(loss)), launch.sink);
    }
  });
}

}  // namespace safeops::cuda
