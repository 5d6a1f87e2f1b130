// The three tensors of a gather or a scatter.
#pragma once

#include "harness.h"

namespace kernel_test {

// A rows x width table, and `count` rows of values that go to or come from it.
struct Shape {
  int64_t rows, count, width;
  bool by_element;
};

template <class T>
struct Tensors {
  Shape shape;
  DeviceArray<T> table, dense;
  DeviceArray<int64_t> index;

  std::optional<Fault> run(Action action, Dtype dtype, bool is_ordered, bool scans_first, Slot slot = {},
                           int stream = 0) const {
    const int64_t table_sizes[] = {shape.rows, shape.width}, dense_sizes[] = {shape.count, shape.width};
    const int64_t strides[] = {shape.width, 1},
                  index_strides[] = {shape.by_element ? shape.width : 1, shape.by_element};
    Request request{action,
                    dtype,
                    {table.bytes(), 2, table_sizes, strides, sizeof(T)},
                    {index.bytes(), 2, dense_sizes, index_strides, 8},
                    {dense.bytes(), 2, dense_sizes, strides, sizeof(T)},
                    0,
                    kByElement};
    request.is_ordered = is_ordered;
    request.scans_first = scans_first;
    return run_job(plan(request), slot, stream);
  }
};

}  // namespace kernel_test
