// The raw dispatcher ops. They write into tensors that Python has allocated, and trust no argument.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "bindings/device.h"
#include "bindings/protocol.h"
#include "core/layout.h"
#include "cpu/api.h"

namespace safeops::bindings {
namespace {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

Dtype dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::Bool: return Dtype::kBool;
    case ScalarType::Byte:
    case ScalarType::Char: return Dtype::kInt8;
    case ScalarType::UInt16:
    case ScalarType::Short: return Dtype::kInt16;
    case ScalarType::UInt32:
    case ScalarType::Int: return Dtype::kInt32;
    case ScalarType::UInt64:
    case ScalarType::Long: return Dtype::kInt64;
    case ScalarType::Half: return Dtype::kHalf;
    case ScalarType::BFloat16: return Dtype::kBFloat16;
    case ScalarType::Float: return Dtype::kFloat;
    case ScalarType::Double: return Dtype::kDouble;
    case ScalarType::ComplexHalf: return Dtype::kComplexHalf;
    case ScalarType::ComplexFloat: return Dtype::kComplexFloat;
    case ScalarType::ComplexDouble: return Dtype::kComplexDouble;
    case ScalarType::Float8_e5m2: return Dtype::kFloat8E5M2;
    case ScalarType::Float8_e4m3fn: return Dtype::kFloat8E4M3;
    default: return Dtype::kOpaque;
  }
}

// A storage can be shrunk under its tensors, as FSDP does between uses of a parameter.
void require_storage(const Tensor& tensor, const View& view) {
  const int64_t span = view.span_bytes();
  if (span == 0) return;
  int64_t bytes = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
  require(view.data != nullptr && tensor.storage_offset() * view.element_size + span <= bytes,
          "a tensor is larger than its storage");
}

View view_of(const Tensor& tensor, bool is_written) {
  // A mutable pointer would make a copy-on-write tensor copy.
  void* data = is_written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  const auto sizes = tensor.sizes();
  const View view{static_cast<char*>(data), static_cast<int>(sizes.size()), sizes.data(), tensor.strides().data(),
                  static_cast<int>(tensor.element_size())};
  require_storage(tensor, view);
  return view;
}

View index_view_of(const Tensor& index) {
  const ScalarType type = index.scalar_type();
  require(type == ScalarType::Long || type == ScalarType::Int, "an index must be int32 or int64");
  return view_of(index, false);
}

Finite finite_of(int64_t flags) {
  return flags & kRejectsInfinity ? Finite::kAll : flags & kRejectsNan ? Finite::kNan : Finite::kOff;
}

Request request_for(Action action, const Tensor& table, const Tensor& index, const Tensor& dense, int64_t dim,
                    int64_t batch_dims, int64_t skipped, int64_t flags) {
  const ScalarType type = table.scalar_type();
  require(dense.scalar_type() == type, "the source and the destination must have the same dtype");
  const bool gathers = action == Action::kGather;
  Request request{action,
                  dtype_of(type),
                  view_of(table, !gathers && action != Action::kScan),
                  index_view_of(index),
                  view_of(dense, gathers),
                  dim,
                  batch_dims,
                  skipped};
  request.reports_indices = flags & kReportsIndices;
  request.finite = finite_of(flags);
  request.scans_first = !gathers && (flags & kScansFirst);
  request.is_ordered = flags & kOrdered;
  request.wraps = flags & kWraps;
  request.is_signed = type != ScalarType::Byte && type != ScalarType::UInt16 && type != ScalarType::UInt32 &&
                      type != ScalarType::UInt64;
  return request;
}

std::optional<int> common_device(const Tensor& first, const Tensor& second, const Tensor& third) {
  const std::optional<int> device = cuda_device_of(first);
  require(cuda_device_of(second) == device && cuda_device_of(third) == device, "all tensors must be on one device");
  return device;
}

int64_t status_of(const std::optional<Fault>& fault) {
  if (!fault) return kDone;
  last_fault() = fault;
  return kFaulted;
}

// The kernels trust the offsets that they keep in a workspace, so no write to the table may reach it.
void require_apart(const View& workspace, const View& table) {
  const auto begin = [](const View& view) { return reinterpret_cast<uintptr_t>(view.data); };
  const auto end = [&](const View& view) { return begin(view) + view.span_bytes(); };
  require(end(workspace) <= begin(table) || end(table) <= begin(workspace), "the workspace overlaps the destination");
}

char* workspace_data(const Tensor& workspace, int device, size_t bytes) {
  const View view = view_of(workspace, true);
  require(cuda_device_of(workspace) == device && workspace.is_contiguous() &&
              static_cast<size_t>(view.numel()) * view.element_size >= bytes &&
              reinterpret_cast<uintptr_t>(view.data) % 16 == 0,
          "the workspace does not fit this call");
  return view.data;
}

int64_t execute(const Job& job, std::optional<int> device, int64_t flags, int64_t route,
                const std::optional<Tensor>& workspace) {
  if (!device) return status_of(cpu::run(job));
  const cuda::Route unpacked{static_cast<uint64_t>(route) >> kContextShift,
                             static_cast<int>(route & ((1 << kContextShift) - 1)), (flags & kCaptured) != 0};
  int64_t status = kDone;
  on_device(*device, [&](const cuda::Queue& queue) {
    const size_t bytes = cuda::workspace_bytes(job);
    if (job.problem.checks_anything() && !unpacked.is_captured && cuda::is_capturing(queue)) {
      status = kCapturing;
    } else if (bytes > 0 && !workspace) {
      status = static_cast<int64_t>(bytes);
    } else {
      status =
          status_of(cuda::run(job, queue, unpacked, bytes > 0 ? workspace_data(*workspace, *device, bytes) : nullptr));
    }
  });
  return status;
}

int64_t gather_into(Tensor out, Tensor table, Tensor index, int64_t dim, int64_t batch_dims, int64_t skipped,
                    int64_t flags, int64_t route) {
  const std::optional<int> device = common_device(out, table, index);
  const Request request = request_for(Action::kGather, table, index, out, dim, batch_dims, skipped, flags);
  return execute(plan(request), device, flags, route, std::nullopt);
}

int64_t scatter_into(Tensor table, Tensor source, Tensor index, std::optional<Tensor> alpha, int64_t dim,
                     int64_t batch_dims, int64_t skipped, int64_t flags, int64_t route,
                     std::optional<Tensor> workspace) {
  const std::optional<int> device = common_device(table, source, index);
  const int64_t action = flags >> kActionShift;
  require(action >= 0 && action < static_cast<int64_t>(Action::kGather), "no such action");
  Request request = request_for(static_cast<Action>(action), table, index, source, dim, batch_dims, skipped, flags);
  if (alpha) {
    require(alpha->is_cpu() && alpha->numel() == 1 && alpha->scalar_type() == table.scalar_type(),
            "alpha must be one element on the CPU, of the destination's dtype");
    request.alpha = view_of(*alpha, false).data;
  }
  if (workspace) require_apart(view_of(*workspace, true), request.table);
  return execute(plan(request), device, flags, route, workspace);
}

int64_t bag_into(Tensor out, Tensor table, Tensor ids, Tensor offsets, std::optional<Tensor> scales, int64_t skipped,
                 int64_t flags, int64_t route) {
  const std::optional<int> device = common_device(out, table, ids);
  common_device(out, offsets, scales.value_or(out));
  require(!scales || scales->scalar_type() == table.scalar_type(), "the scales must have the table's dtype");
  Request request = request_for(Action::kGather, table, ids, out, 0, 0, skipped, flags & ~kWraps);
  request.action = static_cast<Action>(flags >> kActionShift);
  const View scale_view = scales ? view_of(*scales, false) : View{};
  const Job job = plan_bags(request, index_view_of(offsets), scales ? &scale_view : nullptr, flags & kMean);
  return execute(job, device, flags, route, std::nullopt);
}

int64_t scan_values(Tensor values, int64_t flags, int64_t route) {
  const Job job = plan_value_scan(view_of(values, false), dtype_of(values.scalar_type()), finite_of(flags));
  return execute(job, cuda_device_of(values), flags, route, std::nullopt);
}

int64_t scan_indices(Tensor indices, std::optional<Tensor> copy, int64_t low, int64_t size, int64_t skipped,
                     int64_t flags, int64_t route) {
  const std::optional<int> device = common_device(indices, indices, copy.value_or(indices));
  const IndexRule rule{size, skipped, (flags & kExcusesSkipped) != 0, flags & kWraps ? size : 0, low};
  require(!copy || copy->scalar_type() == ScalarType::Long, "the copy must be int64");
  const View copy_view = copy ? view_of(*copy, true) : View{};
  const Job job = plan_index_scan(index_view_of(indices), rule, flags & kReportsIndices, copy ? &copy_view : nullptr);
  return execute(job, device, flags, route, std::nullopt);
}

template <class Library>
void implement(Library& library) {
  library.impl("gather_into", TORCH_BOX(&gather_into));
  library.impl("scatter_into", TORCH_BOX(&scatter_into));
  library.impl("bag_into", TORCH_BOX(&bag_into));
  library.impl("scan_values", TORCH_BOX(&scan_values));
  library.impl("scan_indices", TORCH_BOX(&scan_indices));
}

}  // namespace

std::optional<Fault>& last_fault() {
  thread_local std::optional<Fault> fault;
  return fault;
}

// The extra level expands SAFEOPS_LIBRARY, which lets the simulator load beside the real build.
#define SAFEOPS_DEFINE(name, library) STABLE_TORCH_LIBRARY(name, library)

SAFEOPS_DEFINE(SAFEOPS_LIBRARY, library) {
  library.def(
      "gather_into(Tensor(a!) out, Tensor table, Tensor index, int dim, int batch_dims, int skipped, int flags, "
      "int route) -> int");
  library.def(
      "scatter_into(Tensor(a!) table, Tensor source, Tensor index, Tensor? alpha, int dim, int batch_dims, "
      "int skipped, int flags, int route, Tensor(b!)? workspace) -> int");
  library.def(
      "bag_into(Tensor(a!) out, Tensor table, Tensor ids, Tensor offsets, Tensor? scales, int skipped, int flags, "
      "int route) -> int");
  library.def("scan_values(Tensor values, int flags, int route) -> int");
  library.def(
      "scan_indices(Tensor indices, Tensor(a!)? copy, int low, int size, int skipped, int flags, int route) -> int");
}

STABLE_TORCH_LIBRARY_IMPL(SAFEOPS_LIBRARY, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(SAFEOPS_LIBRARY, CUDA, library) { implement(library); }

}  // namespace safeops::bindings
