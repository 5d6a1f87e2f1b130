#include "core/census.h"

#include <algorithm>

namespace safeops {
namespace {

constexpr int kMostDimensions = 64;
constexpr int kStrides = CensusJob::kOperand + kMostOperands;

struct Dimension {
  int64_t size;
  int64_t strides[kStrides];

  bool follows(int64_t inner_size, const int64_t* inner) const {
    return std::equal(strides, strides + kStrides, inner,
                      [&](int64_t own, int64_t its) { return own == its * inner_size; });
  }
};

}  // namespace

bool plan_census(const View& values, Dtype dtype, const CensusOperand* operands, int operand_count, CensusJob& job) {
  job.elements = values.numel();
  if (values.rank > kMostDimensions || job.elements >= Census::kHandedDown) return false;
  job.data = values.data;
  job.dtype = dtype;
  job.element_size = values.element_size;
  job.finite = finite_test(dtype, Finite::kAll);
  job.is_complex = dtype >= Dtype::kComplexHalf && dtype <= Dtype::kComplexDouble;
  CensusOperand parts[2];
  if (job.is_complex) {
    const Dtype real = job.element_size == 4 ? Dtype::kHalf : job.element_size == 8 ? Dtype::kFloat : Dtype::kDouble;
    parts[0] = parts[1] = {values, real};
    parts[1].view.data += job.element_size / 2;
    operands = parts, operand_count = 2;
  }
  job.operand_count = operand_count;
  for (int i = 0; i < operand_count; ++i) job.operands[i] = {operands[i].view.data, operands[i].dtype};

  Dimension dimensions[kMostDimensions];
  int count = 0;
  int64_t positions = 1;
  for (int back = 1; back <= values.rank; ++back) {
    const int dim = values.rank - back;
    if (values.sizes[dim] == 1) continue;
    Dimension added{values.sizes[dim], {values.byte_stride(dim), positions}};
    for (int i = 0; i < operand_count; ++i) {
      const View& operand = operands[i].view;
      added.strides[CensusJob::kOperand + i] = back <= operand.rank ? operand.byte_stride(operand.rank - back) : 0;
    }
    positions *= added.size;
    int place = count++;
    for (; place > 0 && dimensions[place - 1].strides[0] > added.strides[0]; --place) {
      dimensions[place] = dimensions[place - 1];
    }
    dimensions[place] = added;
  }
  if (count == 0) dimensions[count++] = {1, {job.element_size, 1}};

  job.rank = 0;
  job.is_dense = job.is_row_major = true;
  int64_t inside = 1;
  for (const Dimension* next = dimensions; next < dimensions + count; inside *= next++->size) {
    job.is_dense &= next->strides[CensusJob::kOwn] == inside * job.element_size;
    job.is_row_major &= next->strides[CensusJob::kPosition] == inside;
    if (job.rank > 0 && next->follows(job.axes[job.rank - 1].size, job.axes[job.rank - 1].strides)) {
      job.axes[job.rank - 1].size *= next->size;
      continue;
    }
    if (job.rank == kMostCensusAxes) return false;
    job.axes[job.rank].size = next->size;
    std::copy_n(next->strides, kStrides, job.axes[job.rank++].strides);
  }
  for (int axis = 0; axis < job.rank - 1; ++axis) job.axes[axis].divider = Divider::by(job.axes[axis].size);
  return true;
}

}  // namespace safeops
