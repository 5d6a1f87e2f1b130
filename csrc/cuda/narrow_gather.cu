// A gather of rank 1 or 2 into a contiguous output, with 32-bit arithmetic. That is most gathers, and
// by element their time goes to finding offsets rather than to moving bytes.
#include "cuda/iterator.cuh"
#include "cuda/kernels.cuh"

namespace safeops::cuda {
namespace {

// Unit u is `outer` = u / width steps along the outer axis and u - outer * width along the inner one. So
// modulo 2^32 its offset is u * per_unit + outer * per_outer, with no remainder to compute.
struct NarrowStrides {
  uint32_t per_unit, per_outer;

  static NarrowStrides of(const Problem& vectorized, int64_t Offsets::* tensor) {
    const int64_t inner = vectorized.axes[0].stride.*tensor,
                  outer = vectorized.rank > 1 ? vectorized.axes[1].stride.*tensor : 0;
    return {static_cast<uint32_t>(inner), static_cast<uint32_t>(outer - inner * vectorized.axes[0].size)};
  }

  __device__ __forceinline__ uint32_t offset(uint32_t unit, uint32_t outer) const {
    return unit * per_unit + outer * per_outer;
  }
};

// Each thread owns the units that the iterator gives it. Writes zeros where the index selects nothing.
template <class Value>
__global__ __launch_bounds__(kThreads, 4) void narrow_gather_kernel(const __grid_constant__ Iterator iter,
                                                                    const NarrowStrides of_index,
                                                                    const NarrowStrides of_table,
                                                                    const __grid_constant__ Sink sink) {
  const uint32_t count = iter.units, threads = iter.threads, indexed_stride = iter.indexed_stride;
  bool bad_index = false;
  uint64_t seen = 0;
#pragma unroll 1
  for (uint32_t first = own_thread(); first < count; first += kInFlight * threads) {
    uint32_t units[kInFlight], outers[kInFlight];
    const char* indices[kInFlight];
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      // Past the end, move the first unit again rather than branch.
      units[slot] = first + slot * threads < count ? first + slot * threads : first;
      outers[slot] = divide(iter.axes[0].divider, units[slot]);
      indices[slot] = iter.index.data + of_index.offset(units[slot], outers[slot]);
    }
    int64_t raws[kInFlight];
    if (iter.index.is_64_bit) {
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) raws[slot] = load<int64_t>(indices[slot]);
    } else {
#pragma unroll
      for (int slot = 0; slot < kInFlight; ++slot) raws[slot] = load<int32_t>(indices[slot]);
    }
    Value values[kInFlight];
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      const int64_t index = iter.rule.resolve(raws[slot]);
      bad_index |= iter.rule.offends(index);
      const char* const address = iter.table + of_table.offset(units[slot], outers[slot]) +
                                  uint64_t{static_cast<uint32_t>(index)} * indexed_stride;
      values[slot] = iter.rule.selects(index) ? load_whole<Value>(address) : Value{};
    }
#pragma unroll
    for (int slot = 0; slot < kInFlight; ++slot) {
      seen |= iter.finite.marks(values[slot]);
      store_whole(iter.dense + uint64_t{units[slot]} * sizeof(Value), values[slot]);
    }
  }
  report_own_units(iter, sink, bad_index, seen);
}

}  // namespace

bool is_narrow_gather(const Problem& vectorized) {
  // Units fit 31 bits, which leaves room for a thread's steps past the end.
  if (vectorized.rank > 2 || vectorized.units > tuning().narrow_iterator_units || vectorized.index.data == nullptr)
    return false;
  int64_t dense_stride = vectorized.unit_bytes();
  Offsets last{};
  for (int axis = 0; axis < vectorized.rank; dense_stride *= vectorized.axes[axis++].size) {
    if (vectorized.axes[axis].size > 1 && vectorized.axes[axis].stride.dense != dense_stride) return false;
    last.advance(vectorized.axes[axis].stride, vectorized.axes[axis].size - 1);
  }
  return static_cast<uint64_t>(last.index | last.table | vectorized.rule.size | vectorized.indexed_stride) <=
         UINT32_MAX;
}

void gather_narrow(const Problem& vectorized, const Launch& launch) {
  with_word(vectorized.unit_bytes(), [&](auto word) {
    start_iterator(narrow_gather_kernel<typename decltype(word)::type>, launch, vectorized,
                   NarrowStrides::of(vectorized, &Offsets::index), NarrowStrides::of(vectorized, &Offsets::table));
  });
}

}  // namespace safeops::cuda
