// Stock's rules for arguments, with its exception types and the phrases that people search for.
#pragma once

#include "torch/check_config.h"
#include "torch/indexing.h"

namespace safeops::ops {

// Messages begin with this, which prints as "gather(): ".
struct From {
  const CheckConfig& check;
};
std::ostream& operator<<(std::ostream& stream, const From& from);

// As Python prints it.
std::string dtype_name(const Tensor& tensor);

struct Named {
  const char* name;
  const Tensor& tensor;
};

// Those that are defined must be dense, and on the device of the first.
void require_tensors(const CheckConfig& check, std::initializer_list<Named> tensors);

int64_t wrap_dim(int64_t dim, const Tensor& tensor);

inline bool has_index_dtype(const Tensor& tensor) {
  return tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt;
}
void require_index_dtype(const CheckConfig& check, const Named& index);
void require_vector_index(const CheckConfig& check, const Tensor& index);

// Whether a gather's or scatter's index fits `other`. Only an empty one gets false and no error: stock forgives it.
bool index_fits(const CheckConfig& check, const Tensor& index, const Named& other, std::optional<int64_t> free_dim);
// What takes the place of such an index.
Tensor no_indices(const Tensor& index, const Tensor& table);

// The size that the largest index needs. It waits for the device, as stock does.
SymInt size_for(const Tensor& index);

// Autocast widens the mixed float operands of some ops; which ones depends on the device.
void promote_under_autocast(at::DeviceType device, Tensor& first, Tensor& second);

}  // namespace safeops::ops
