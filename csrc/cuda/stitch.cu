// A gather of rows that do not split into 16-byte units, into an output that does.
#include "cuda/kernels.cuh"
#include "cuda/walk.cuh"

namespace safeops::cuda {
namespace {

constexpr int kVectorBytes = 16;
constexpr int kVectors = kInFlight / 2;  // a batch holds the first and the last unit of each

// Which units make up one vector of the output. They lie in one row or in two.
struct Seam {
  int units;
  int in_first_row;
};

template <int kUnits, class Body>
__device__ __forceinline__ bool for_each_own_seam(const Walk& walk, const Body& body) {
  const Axis& row = walk.axes[0];
  const int64_t step = walk.threads * kUnits;
  bool offends = false;
#pragma unroll 1
  for (int64_t start = own_thread() * kUnits; start < walk.units; start += kVectors * step) {
    Batch batch;
    Seam seams[kVectors];
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const bool exists = start + vector * step < walk.units;
      const int64_t first = exists ? start + vector * step : start;
      const int64_t left = walk.units - first, left_in_row = (row.divider.divide(first) + 1) * row.size - first;
      const int units = left < kUnits ? static_cast<int>(left) : kUnits;
      seams[vector] = {units, left_in_row < units ? static_cast<int>(left_in_row) : units};
      batch.exists[2 * vector] = exists;
      batch.exists[2 * vector + 1] = exists && left_in_row < units;
      batch.units[2 * vector] = first;
      batch.units[2 * vector + 1] = first + units - 1;
    }
    offends |= select(walk, batch);
    body(batch, seams);
  }
  return offends;
}

// A thread owns whole vectors of the output, so it reads two indices for each, not one for each Piece.
template <class Piece>
__global__ __launch_bounds__(kThreads, 3) void stitch_kernel(const __grid_constant__ Walk walk,
                                                             const __grid_constant__ Sink sink) {
  constexpr int kSize = sizeof(Piece), kUnits = kVectorBytes / kSize;
  uint64_t seen = 0;
  const bool bad_index = for_each_own_seam<kUnits>(walk, [&](const Batch& batch, const Seam(&seams)[kVectors]) {
    Pack<Piece, kUnits> vectors[kVectors];
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const Seam& seam = seams[vector];
      const int head = 2 * vector, tail = head + 1;
      // Where the vector would begin if all of it lay in the second row.
      const int64_t tail_start = batch.table[tail] - (seam.units - 1) * kSize;
#pragma unroll
      for (int i = 0; i < kUnits; ++i) {
        const bool is_head = i < seam.in_first_row;
        const bool is_read = is_head ? batch.is_selected[head] : batch.is_selected[tail] && i < seam.units;
        const int64_t offset = (is_head ? batch.table[head] : tail_start) + i * kSize;
        vectors[vector].values[i] = is_read ? load_whole<Piece>(walk.table + offset) : Piece{};
      }
    }
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      if (!batch.exists[2 * vector]) continue;
      seen |= walk.finite.marks(vectors[vector]);
      char* const address = walk.dense + batch.units[2 * vector] * kSize;
      if (seams[vector].units == kUnits) {
        store_whole(address, vectors[vector]);
      } else {
#pragma unroll
        for (int i = 0; i < kUnits - 1; ++i) {
          if (i < seams[vector].units) store_whole(address + i * kSize, vectors[vector].values[i]);
        }
      }
    }
  });

  report(sink, kBadIndex, bad_index && walk.reports_indices, [&](Tally& tally) {
    for_each_own_seam<kUnits>(walk, [&](const Batch& batch, const Seam(&seams)[kVectors]) {
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        const auto [units, in_first_row] = seams[vector];
        const int64_t first = batch.units[2 * vector];
        tally_slot(walk, batch, 2 * vector, first, in_first_row, tally);
        tally_slot(walk, batch, 2 * vector + 1, first + in_first_row, units - in_first_row, tally);
      }
    });
  });
  report(sink, kBadValue, walk.finite.fails(seen), [&](Tally& tally) {
#pragma unroll 1
    for (int64_t first = own_thread() * kUnits; first < walk.units; first += walk.threads * kUnits) {
#pragma unroll 1
      for (int64_t unit = first; unit < first + kUnits && unit < walk.units; ++unit)
        tally_values(walk, unit, 0, walk.unit.elements, tally);
    }
  });
}

}  // namespace

bool is_worth_stitching(const Problem& folded) {
  const int64_t size = folded.unit_bytes();
  const Axis& row = folded.axes[0];
  if (size < 2 || size > tuning().stitched_alignment) return false;
  if (row.stride.index != 0 || row.stride.table != size || row.size * size < kVectorBytes) return false;
  int64_t contiguous = size;
  for (int axis = 0; axis < folded.rank; contiguous *= folded.axes[axis++].size) {
    if (folded.axes[axis].stride.dense != contiguous) return false;
  }
  return reinterpret_cast<uintptr_t>(folded.dense) % kVectorBytes == 0;
}

void gather_stitched(const Problem& folded, const Launch& launch) {
  const int64_t vectors = ceil_div(folded.units * folded.unit_bytes(), kVectorBytes);
  const Walk walk = Walk::over(folded, blocks_for(launch, vectors, kVectors));
  const auto kernel = folded.unit_bytes() == 2 ? stitch_kernel<uint16_t> : stitch_kernel<uint32_t>;
  start_blocks(kernel, launch, walk.blocks, walk, launch.sink);
}

}  // namespace safeops::cuda
