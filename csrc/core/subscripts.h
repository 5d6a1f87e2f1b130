// The task that checks the index tensors of `x[i, :, j]` and makes one index of them.
#pragma once

#include "core/fault_record.h"
#include "core/job.h"

namespace safeops {

struct Subscripts {
  static constexpr int kMostAxes = 8;

  struct Part {
    IndexArray index;
    IndexRule rule;
    int64_t weight;
  };
  struct BroadcastAxis {
    int64_t size;
    Divider divider;
    int64_t strides[kMostSubscripts];
  };

  int64_t items;
  int64_t count;  // of positions in the shape that the parts broadcast to
  int part_count;
  Part parts[kMostSubscripts];
  int rank;                       // at least 1
  BroadcastAxis axes[kMostAxes];  // innermost first
  bool reports;
  // Contiguous int64: the weighted sum of the parts, or -1 where one is bad.
  char* flat;
  // If it has axes, each sum is then turned into a number of steps through memory.
  TableOrder steps;
  // A scan of the values that the index is for, which saves an in-place call on a GPU a launch.
  Problem values;

  // Adds each part's offset at a position.
  SAFEOPS_INLINE void locate(int64_t position, int64_t (&offsets)[kMostSubscripts]) const {
    for (int axis = 0; axis < rank; ++axis) {
      const int64_t outer = axis + 1 < rank ? axes[axis].divider.divide(position) : 0;
      for (int part = 0; part < kMostSubscripts; ++part) {
        offsets[part] += (position - outer * axes[axis].size) * axes[axis].strides[part];
      }
      position = outer;
    }
  }

  // Calls body(number of a part, its index at this position).
  template <class Body>
  SAFEOPS_INLINE void for_each_part(int64_t position, const Body& body) const {
    int64_t offsets[kMostSubscripts] = {};
    locate(position, offsets);
    for (int part = 0; part < kMostSubscripts; ++part) {
      if (part < part_count) body(part, parts[part].index.at(offsets[part]));
    }
  }

  SAFEOPS_INLINE unsigned run(int64_t item) const {
    unsigned suspected = 0;
    if (item < count) {
      uint64_t sum = 0;
      for_each_part(item, [&](int part, int64_t raw) {
        const IndexRule& rule = parts[part].rule;
        const int64_t index = rule.resolve(raw);
        suspected |= unsigned{rule.offends(index)} << (kBadIndex + part);
        sum += static_cast<uint64_t>(index) * parts[part].weight;
      });
      store<int64_t>(flat + 8 * item, suspected        ? -1
                                      : steps.rank > 0 ? steps.position_of(sum)
                                                       : static_cast<int64_t>(sum));
      if (!reports) suspected = 0;
    }
    if (item < values.units) {
      const int bytes = static_cast<int>(values.unit.elements) * values.element_size;
      suspected |= unsigned{values.finite.rejects(load_bits(values.dense + values.locate(item).dense, bytes))}
                   << kBadValue;
    }
    return suspected;
  }

  SAFEOPS_INLINE void tally(FaultKind kind, int64_t item, FaultRecord& tally) const {
    if (kind == kBadValue && item < values.units) tally_values(values, item, 0, values.unit.elements, tally);
    if (kind == kBadValue || item >= count) return;
    for_each_part(item, [&](int part, int64_t raw) {
      const IndexRule& rule = parts[part].rule;
      if (kBadIndex + part == kind && rule.offends(rule.resolve(raw))) tally.add({item, raw, {0, 0}});
    });
  }
};

}  // namespace safeops
