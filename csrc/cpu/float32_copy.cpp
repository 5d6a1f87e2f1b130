// Scatter with a reduction in a 16-bit dtype, through a float32 copy of the table.
//
// The copy has the table's layout at twice the size, so the table must have no gaps.
#include <memory>

#include "cpu/kernels.h"
#include "cpu/updaters.h"

namespace safeops::cpu {
namespace {

// Keeps the copy O(indices), and the two passes over it cheaper than a sort.
constexpr int64_t kMostElementsPerUnit = 16;
// Where the table falls into slabs, a thread copies about this much of it at a time.
constexpr int64_t kSlabElements = 16 << 10;

// From the first element of the table that the problem can reach to the last.
int64_t span_of(const Problem& rows) {
  int64_t last = (rows.rule.size - 1) * rows.indexed_stride + (rows.unit.elements - 1) * rows.unit.stride.table;
  for (int axis = 0; axis < rows.rank; ++axis) last += (rows.axes[axis].size - 1) * rows.axes[axis].stride.table;
  return last / rows.element_size + 1;
}

Problem onto(const Problem& rows, float* copy) {
  Problem wide = rows;
  wide.table = reinterpret_cast<char*>(copy);
  wide.indexed_stride *= 2;
  wide.unit.stride.table *= 2;
  for (int axis = 0; axis < wide.rank; ++axis) wide.axes[axis].stride.table *= 2;
  return wide;
}

template <class T>
void copy_in(const char* table, float* copy, int64_t count) {
  vectorised([&] {
    for_each_element<T>(count, sizeof(T), [&](int64_t i, int64_t at) { copy[i] = widen(load<T>(table + at)); });
  });
}

template <class T>
Findings copy_back(const Job& job, char* table, const float* copy, int64_t count) {
  return vectorised([&] {
    const MagnitudeTest finite = job.problem.finite, non_finite = finite_test(job.dtype, Finite::kAll);
    Findings found;
    alignas(64) T results[kTileOf<T>];
    for (int64_t done = 0; done < count; done += kTileOf<T>) {
      const int64_t width = std::min(kTileOf<T>, count - done);
      char* const to = table + done * sizeof(T);
      for (int64_t i = 0; i < width; ++i) results[i] = narrow<T>(copy[done + i]);
      if (!non_finite.fails(marks_of<T>(non_finite, results, width))) {
        std::memcpy(to, results, width * sizeof(T));
        continue;
      }
      for (int64_t i = 0; i < width; ++i) {
        char* const at = to + i * sizeof(T);
        if (finite.rejects(results[i])) note_result(job, at, results[i], found);
        // A NaN that no term reached keeps its bits.
        if (bit_cast<uint32_t>(copy[done + i]) != bit_cast<uint32_t>(widen(load<T>(at)))) store(at, results[i]);
      }
    }
    return found;
  });
}

template <class T>
Findings reduce_as(const Job& job, const Problem& rows) {
  const int outer = rows.rank - 1;
  const int64_t steps = rows.axes[outer].size, step_span = span_of(slice(rows, outer, 0, 1));
  const int64_t tasks = reader_tasks(rows);
  if (steps >= tasks && rows.axes[outer].stride.table >= step_span * rows.element_size) {
    const int64_t at_once = std::clamp<int64_t>(kSlabElements * sizeof(T) / rows.axes[outer].stride.table, 1, steps);
    const int64_t slab_span = span_of(slice(rows, outer, 0, at_once));
    const std::unique_ptr<float[]> copies(new float[tasks * slab_span]);
    return gather_findings(tasks, [&](int64_t task) {
      float* const copy = copies.get() + task * slab_span;
      const int64_t end = split_point(steps, task + 1, tasks);
      Findings found;
      for (int64_t step = split_point(steps, task, tasks); step < end; step += at_once) {
        const Problem slab = slice(rows, outer, step, std::min(step + at_once, end));
        copy_in<T>(slab.table, copy, span_of(slab));
        found.merge(update<T>(job, whole(onto(slab, copy))));
        found.merge(copy_back<T>(job, slab.table, copy, span_of(slab)));
      }
      return found;
    });
  }

  const int64_t span = span_of(rows), parts = task_count(span * 6);
  const std::unique_ptr<float[]> copy(new float[span]);
  const auto each_part = [&](const auto& body) {
    return gather_findings(parts, [&](int64_t part) {
      const int64_t begin = split_point(span, part, parts);
      return body(rows.table + begin * sizeof(T), copy.get() + begin, split_point(span, part + 1, parts) - begin);
    });
  };
  each_part([](char* table, float* part, int64_t count) { return copy_in<T>(table, part, count), Findings{}; });
  const Problem wide = onto(rows, copy.get());
  Findings found = on_every_writer(Writers(wide), [&](const Share& share) { return update<T>(job, share); });
  found.merge(
      each_part([&](char* table, float* part, int64_t count) { return copy_back<T>(job, table, part, count); }));
  return found;
}

}  // namespace

bool suits_float32_copy(const Job& job, const Problem& rows) {
  if (job.dtype == Dtype::kComplexHalf || rows.rule.size == 0) return false;
  int64_t reached = rows.rule.size * rows.unit.elements;
  for (int axis = 0; axis < rows.rank; ++axis) reached *= rows.axes[axis].stride.table == 0 ? 1 : rows.axes[axis].size;
  return reached == span_of(rows) && reached <= kMostElementsPerUnit * rows.units;
}

Findings reduce_in_float32_copy(const Job& job, const Problem& rows) {
  return job.dtype == Dtype::kHalf ? reduce_as<Half>(job, rows) : reduce_as<BFloat16>(job, rows);
}

}  // namespace safeops::cpu
