// Scatter with a reduction in a 16-bit dtype, through a float32 copy of the table.
//
// The copy has the table's layout at twice the size, so the table must have no gaps.
#include "cpu/kernels.h"
#include "cpu/split_reduction.h"

namespace safeops::cpu {
namespace {

// Where the table falls into slabs, a thread copies about this much of it at a time.
constexpr int64_t kSlabElements = 16 << 10;

Problem onto(const Problem& rows, float* copy) {
  Problem wide = rows;
  wide.table = reinterpret_cast<char*>(copy);
  wide.indexed_stride *= 2;
  wide.unit.stride.table *= 2;
  for (int axis = 0; axis < wide.rank; ++axis) wide.axes[axis].stride.table *= 2;
  return wide;
}

// `before` keeps what was copied. It is null unless the job is in place.
template <class T>
void copy_in(const char* table, float* copy, T* before, int64_t count) {
  if (before) table = static_cast<const char*>(std::memcpy(before, table, count * sizeof(T)));
  with_simd([&] {
    for_each_element<T>(count, sizeof(T), [&](int64_t i, int64_t at) { copy[i] = widen(load<T>(table + at)); });
  });
}

template <class T>
FaultFlags copy_back(const Job& job, char* table, const float* copy, const T* before, int64_t count) {
  return with_simd([&] {
    const MagnitudeTest finite = job.problem.finite, non_finite = finite_test(job.dtype, Finite::kAll);
    const char* const old = before ? reinterpret_cast<const char*>(before) : table;
    const auto has_changed = [&](int64_t i) {
      return bit_cast<uint32_t>(copy[i]) != bit_cast<uint32_t>(widen(load<T>(old + i * sizeof(T))));
    };
    FaultFlags found;
    alignas(64) T results[kTileOf<T>];
    for (int64_t done = 0; done < count; done += kTileOf<T>) {
      const int64_t width = std::min(kTileOf<T>, count - done);
      char* const to = table + done * sizeof(T);
      int unchanged = 0;
      for (int64_t i = 0; before && i < width; ++i) unchanged += !has_changed(done + i);
      for (int64_t i = 0; i < width; ++i) results[i] = narrow<T>(copy[done + i]);
      if (!non_finite.fails(marks_of<T>(non_finite, results, width)) && unchanged % width == 0) {
        if (unchanged == 0) std::memcpy(to, results, width * sizeof(T));
        continue;
      }
      for (int64_t i = 0; i < width; ++i) {
        char* const at = to + i * sizeof(T);
        if (finite.rejects(results[i])) note_result(job, at, results[i], found);
        // What no term reached keeps its bits, a NaN's too.
        if (has_changed(done + i)) store(at, results[i]);
      }
    }
    return found;
  });
}

template <class T>
FaultFlags reduce_as(const Job& job, const Problem& rows) {
  const int outer = rows.rank - 1;
  const int64_t steps = rows.axes[outer].size, step_span = span_of(slice(rows, outer, 0, 1));
  const int64_t tasks = reader_tasks(rows);
  if (steps >= tasks && rows.axes[outer].stride.table >= step_span * rows.element_size) {
    const int64_t at_once = std::clamp<int64_t>(kSlabElements * sizeof(T) / rows.axes[outer].stride.table, 1, steps);
    const int64_t slab_span = span_of(slice(rows, outer, 0, at_once));
    const auto copies = new_scratch<float>(tasks * slab_span);
    const auto befores = job.is_in_place ? new_scratch<T>(tasks * slab_span) : nullptr;
    return merge_over_tasks(tasks, [&](int64_t task) {
      float* const copy = copies.get() + task * slab_span;
      T* const before = befores ? befores.get() + task * slab_span : nullptr;
      const int64_t end = split_point(steps, task + 1, tasks);
      FaultFlags found;
      for (int64_t step = split_point(steps, task, tasks); step < end; step += at_once) {
        const Problem slab = slice(rows, outer, step, std::min(step + at_once, end));
        copy_in<T>(slab.table, copy, before, span_of(slab));
        found.merge(update<T>(job, whole(onto(slab, copy))));
        found.merge(copy_back<T>(job, slab.table, copy, before, span_of(slab)));
      }
      return found;
    });
  }

  const int64_t span = span_of(rows);
  const auto copy = new_scratch<float>(span);
  const auto before = job.is_in_place ? new_scratch<T>(span) : nullptr;
  const auto before_at = [&](int64_t begin) { return before ? before.get() + begin : nullptr; };
  on_every_part(span, [&](int64_t begin, int64_t end) {
    copy_in<T>(rows.table + begin * sizeof(T), copy.get() + begin, before_at(begin), end - begin);
    return FaultFlags{};
  });
  FaultFlags found = update_all<T>(job, onto(rows, copy.get()), span);
  found.merge(on_every_part(span, [&](int64_t begin, int64_t end) {
    return copy_back<T>(job, rows.table + begin * sizeof(T), copy.get() + begin, before_at(begin), end - begin);
  }));
  return found;
}

}  // namespace

bool suits_float32_copy(const Job& job, const Problem& rows) {
  const int64_t span = gapless_span_of(rows);
  return job.dtype != Dtype::kComplexHalf && span > 0 && span <= kMostElementsPerUnit * rows.units;
}

FaultFlags reduce_in_float32_copy(const Job& job, const Problem& rows) {
  return job.dtype == Dtype::kHalf ? reduce_as<Half>(job, rows) : reduce_as<BFloat16>(job, rows);
}

}  // namespace safeops::cpu
