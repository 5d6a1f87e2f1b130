// A gather of rows that do not split into 16-byte units, into an output that does.
#include "cuda/iterator.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

constexpr int kVectorBytes = 16;
constexpr int kVectors = kInFlight / 2;  // a batch holds the first and the last unit of each

// Which units make up one vector of the output. They lie in one row or in two.
struct RowBoundary {
  int units;
  int in_first_row;
};

template <int kUnits, class Body>
__device__ __forceinline__ bool for_each_own_vector(const Iterator& iter, const Body& body) {
  const Axis& row = iter.axes[0];
  const int64_t step = iter.threads * kUnits;
  bool offends = false;
#pragma unroll 1
  for (int64_t start = own_thread() * kUnits; start < iter.units; start += kVectors * step) {
    Batch batch;
    RowBoundary boundaries[kVectors];
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      const bool exists = start + vector * step < iter.units;
      const int64_t first = exists ? start + vector * step : start;
      const int64_t left = iter.units - first, left_in_row = (row.divider.divide(first) + 1) * row.size - first;
      const int units = left < kUnits ? static_cast<int>(left) : kUnits;
      boundaries[vector] = {units, left_in_row < units ? static_cast<int>(left_in_row) : units};
      batch.exists[2 * vector] = exists;
      batch.exists[2 * vector + 1] = exists && left_in_row < units;
      batch.units[2 * vector] = first;
      batch.units[2 * vector + 1] = first + units - 1;
    }
    offends |= select(iter, batch);
    body(batch, boundaries);
  }
  return offends;
}

// A thread owns whole vectors of the output, so it reads two indices for each, not one for each Piece.
template <class Piece>
__global__ __launch_bounds__(kThreads, 3) void unaligned_gather_kernel(const __grid_constant__ Iterator iter,
                                                                       const __grid_constant__ Sink sink) {
  constexpr int kSize = sizeof(Piece), kUnits = kVectorBytes / kSize;
  uint64_t seen = 0;
  const bool bad_index =
      for_each_own_vector<kUnits>(iter, [&](const Batch& batch, const RowBoundary(&boundaries)[kVectors]) {
        Pack<Piece, kUnits> vectors[kVectors];
#pragma unroll
        for (int vector = 0; vector < kVectors; ++vector) {
          const RowBoundary& boundary = boundaries[vector];
          const int head = 2 * vector, tail = head + 1;
          // Where the vector would begin if all of it lay in the second row.
          const int64_t tail_start = batch.table[tail] - (boundary.units - 1) * kSize;
#pragma unroll
          for (int i = 0; i < kUnits; ++i) {
            const bool is_head = i < boundary.in_first_row;
            const bool is_read = is_head ? batch.is_selected[head] : batch.is_selected[tail] && i < boundary.units;
            const int64_t offset = (is_head ? batch.table[head] : tail_start) + i * kSize;
            vectors[vector].values[i] = is_read ? load_whole<Piece>(iter.table + offset) : Piece{};
          }
        }
#pragma unroll
        for (int vector = 0; vector < kVectors; ++vector) {
          if (!batch.exists[2 * vector]) continue;
          seen |= iter.finite.marks(vectors[vector]);
          char* const address = iter.dense + batch.units[2 * vector] * kSize;
          if (boundaries[vector].units == kUnits) {
            store_whole(address, vectors[vector]);
          } else {
#pragma unroll
            for (int i = 0; i < kUnits - 1; ++i) {
              if (i < boundaries[vector].units) store_whole(address + i * kSize, vectors[vector].values[i]);
            }
          }
        }
      });

  report(sink, kBadIndex, bad_index && iter.reports_indices, [&](FaultRecord& tally) {
    for_each_own_vector<kUnits>(iter, [&](const Batch& batch, const RowBoundary(&boundaries)[kVectors]) {
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        const auto [units, in_first_row] = boundaries[vector];
        const int64_t first = batch.units[2 * vector];
        tally_slot(iter, batch, 2 * vector, first, in_first_row, tally);
        tally_slot(iter, batch, 2 * vector + 1, first + in_first_row, units - in_first_row, tally);
      }
    });
  });
  report(sink, kBadValue, iter.finite.fails(seen), [&](FaultRecord& tally) {
#pragma unroll 1
    for (int64_t first = own_thread() * kUnits; first < iter.units; first += iter.threads * kUnits) {
#pragma unroll 1
      for (int64_t unit = first; unit < first + kUnits && unit < iter.units; ++unit)
        tally_values(iter, unit, 0, iter.unit.elements, tally);
    }
  });
}

}  // namespace

bool suits_unaligned_gather(const Problem& vectorized) {
  const int64_t size = vectorized.unit_bytes();
  const Axis& row = vectorized.axes[0];
  if (size < 2 || size > tuning().unaligned_gather_alignment) return false;
  if (row.stride.index != 0 || row.stride.table != size || row.size * size < kVectorBytes) return false;
  int64_t contiguous = size;
  for (int axis = 0; axis < vectorized.rank; contiguous *= vectorized.axes[axis++].size) {
    if (vectorized.axes[axis].stride.dense != contiguous) return false;
  }
  return reinterpret_cast<uintptr_t>(vectorized.dense) % kVectorBytes == 0;
}

void gather_unaligned(const Problem& vectorized, const Launch& launch) {
  const int64_t vectors = ceil_div(vectorized.units * vectorized.unit_bytes(), kVectorBytes);
  const Iterator iter = Iterator::over(vectorized, blocks_for(launch, vectors, kVectors));
  const auto kernel =
      vectorized.unit_bytes() == 2 ? unaligned_gather_kernel<uint16_t> : unaligned_gather_kernel<uint32_t>;
  start_blocks(kernel, launch, iter.blocks, iter, launch.sink);
}

}  // namespace safeops::cuda
