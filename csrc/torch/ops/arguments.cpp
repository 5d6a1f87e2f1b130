#include "torch/ops/arguments.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "torch/kernels.h"

namespace safeops::ops {
namespace {

// Python writes SparseCsr as torch.sparse_csr.
std::string layout_name(at::Layout layout) {
  if (layout == at::kSparse) return "torch.sparse_coo";
  std::string name;
  for (const char letter : c10::str(layout)) {
    if (std::isupper(letter) && !name.empty()) name += '_';
    name += static_cast<char>(std::tolower(letter));
  }
  return "torch." + name;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const From& from) { return stream << from.check.op.view() << "(): "; }

std::string dtype_name(const Tensor& tensor) { return "torch." + name_of(tensor.scalar_type()); }

void require_tensors(const CheckConfig& check, std::initializer_list<Named> tensors) {
  const Named& first = *tensors.begin();
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined()) continue;
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided, From{check}, "safeops takes dense tensors, but '",
                                name, "' has layout ", layout_name(tensor.layout()));
    TORCH_CHECK(tensor.device() == first.tensor.device() || first.tensor.is_meta(), From{check},
                "Expected all tensors to be on the same device, but '", name, "' is on ", tensor.device(), " and '",
                first.name, "' is on ", first.tensor.device());
  }
}

int64_t wrap_dim(int64_t dim, const Tensor& tensor) { return c10::maybe_wrap_dim(dim, tensor.dim()); }

void require_index_dtype(const CheckConfig& check, const Named& index) {
  TORCH_CHECK(has_index_dtype(index.tensor), From{check}, "Expected dtype int32 or int64 for ", index.name,
              ", but got ", dtype_name(index.tensor));
}

void require_vector_index(const CheckConfig& check, const Tensor& index) {
  TORCH_CHECK_INDEX(index.dim() <= 1, From{check}, "Index is supposed to be a vector, but has shape ",
                    index.sym_sizes());
  require_index_dtype(check, {"index", index});
}

bool index_fits(const CheckConfig& check, const Tensor& index, const Named& other, std::optional<int64_t> free_dim) {
  const bool has_its_rank = rank_of(index) == rank_of(other.tensor);
  int64_t dim = 0;
  const auto fits = [&] { return TORCH_GUARD_OR_TRUE(size_of(index, dim).sym_le(size_of(other.tensor, dim))); };
  while (has_its_rank && dim < rank_of(index) && (dim == free_dim || fits())) ++dim;
  if (has_index_dtype(index) && dim == rank_of(index)) return true;
  if (is_empty(index)) return false;
  require_index_dtype(check, {"index", index});
  TORCH_CHECK(has_its_rank, From{check}, "Index tensor must have the same number of dimensions as ", other.name,
              " tensor, but their shapes are ", index.sym_sizes(), " and ", other.tensor.sym_sizes());
  C10_THROW_ERROR(Error, c10::str(From{check}, "Size does not match at dimension ", dim, ": index ", index.sym_sizes(),
                                  " must be no larger than ", other.name, " ", other.tensor.sym_sizes(),
                                  free_dim ? c10::str(" apart from dimension ", *free_dim) : ""));
}

Tensor no_indices(const Tensor& index, const Tensor& table) {
  return index.new_empty(at::DimVector(rank_of(table), 0), index.options().dtype(at::kLong));
}

SymInt size_for(const Tensor& index) {
  if (is_empty(index)) return 0;
  const SymInt largest = index.max().item().toSymInt();
  TORCH_CHECK(largest.maybe_as_int() != INT64_MAX, "safeops: no tensor is large enough for the index ", largest);
  return (largest + 1).max(0);
}

void promote_under_autocast(at::DeviceType device, Tensor& first, Tensor& second) {
  const auto is_eligible = [](const Tensor& tensor) {
    return tensor.is_floating_point() && (tensor.element_size() == 2 || tensor.element_size() == 4);
  };
  const auto key = device == at::kCUDA ? c10::DispatchKey::AutocastCUDA : c10::DispatchKey::AutocastCPU;
  if (first.scalar_type() == second.scalar_type() || first.device().type() != device) return;
  if (c10::impl::tls_is_dispatch_key_excluded(key) || !is_eligible(first) || !is_eligible(second)) return;
  first = first.to(at::kFloat);
  second = second.to(at::kFloat);
}

}  // namespace safeops::ops
