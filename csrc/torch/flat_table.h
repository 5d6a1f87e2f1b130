// A gather or a scatter as the kernels see it, with the dimensions that its index counts through made one.
#pragma once

#include "torch/jobs.h"

namespace safeops::ops::kernels {

// How many steps of their greatest common stride each of those dimensions takes through the table's memory.
at::DimVector steps_of(const Tensor& table, const Indexing& indexing);
// Whether no single stride steps through them, as in a transposed matrix.
bool needs_steps(const Tensor& table, const Indexing& indexing);

// Where steps are needed, a launch first turns the index into them and checks it, unless it counts them already.
// So the cost is O(indices) whatever the strides.
class FlatTable {
 public:
  FlatTable(const Tensor& table, const Tensor& index, const Indexing& indexing, const CheckConfig& check,
            bool is_written);

  Request request(Action action, const View& dense) const;
  std::string operands(bool reads_table) const;

 private:
  void step_through_memory();
  Tensor index_in_steps() const;
  void replace_span(int64_t size, int64_t stride);
  Text index_name() const { return steps_.empty() ? check_.index_name : Text(); }

  const Tensor &table_, &index_;
  const Indexing& indexing_;
  const CheckConfig& check_;
  View whole_, view_;
  Tensor copy_, stepping_index_;
  at::DimVector sizes_, strides_, steps_;
};

}  // namespace safeops::ops::kernels
