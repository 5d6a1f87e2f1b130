// What the files that turn tensors into jobs share.
#pragma once

#include "torch/allocation.h"
#include "torch/kernels.h"

namespace safeops::ops::kernels {

View index_view_of(const Tensor& index);
inline IndexArray array_of(const View& index) { return {index.data, index.element_size == 8}; }
Finite finite_of(const CheckConfig& check);
bool has_sign(const Tensor& tensor);
void require_one_device(const Tensor& first, const Tensor& second);

template <class Operands>
void launch(Job&& job, const Tensor& beside, const CheckConfig& check, const Operands& operands,
            bool is_in_place = false) {
  Tensor workspace;  // from torch's allocator, which keeps it for the stream and has its own out-of-memory error
  const auto allocate = [&](size_t bytes) {
    workspace = empty(beside, static_cast<int64_t>(bytes), at::kByte);
    return static_cast<char*>(workspace.mutable_data_ptr());
  };
  const Text& subject = check.index_name ? check.index_name : check.value_name;
  runtime::launch(job, {{check.op, subject, check.is_backward, check.location, device_number(beside)},
                        check.options.on_fault.value_or(OnFault::kRaise),
                        is_in_place,
                        std::cref(operands),
                        std::cref(allocate)});
}

inline void launch_unchecked(Job&& job, const Tensor& beside, const CheckConfig& check) {
  launch(std::move(job), beside, check.silent(), [] { return std::string(); });
}

void announce(const CheckConfig& check, const Tensor& written, std::initializer_list<const Tensor*> read);

// Operands are the name and the fields of a class in safeops/_faults/explain.py.
std::string move_operands(at::IntArrayRef table_shape, at::ScalarType dtype, const std::string& index_layout,
                          const Indexing& indexing, const CheckConfig& check, bool reads_table,
                          at::IntArrayRef steps = {});
std::string index_layout(const Text& name, at::IntArrayRef shape, at::IntArrayRef strides);
inline std::string index_layout(const Text& name, const Tensor& index) {
  return index_layout(name, index.sizes(), index.strides());
}
std::string index_scan_operands(const Text& name, const Tensor& index, const IndexRule& rule,
                                std::optional<int64_t> dim);
std::string value_scan_operands(const Text& name, const Tensor& values);

}  // namespace safeops::ops::kernels
