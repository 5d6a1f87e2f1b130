#include <cuda_runtime.h>

#include "cuda/support.h"

namespace safeops::cuda {
namespace {

constexpr int kOldestMajor = 7;

std::string release(int version) { return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10); }

std::string built_with() { return "this build uses CUDA " + release(CUDART_VERSION); }

int driver_version() {
  int version = 0;  // as it stays where there is no driver
  cudaDriverGetVersion(&version);
  return version;
}

struct Capability {
  explicit Capability(int device) {
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  }
  std::string name() const { return std::to_string(major) + "." + std::to_string(minor); }

  int major = 0, minor = 0;
};

std::string about_the_driver() {
  const int driver = driver_version();
  if (driver == 0) return built_with() + ", but there is no NVIDIA driver. Install one";
  return built_with() + ", but the NVIDIA driver supports only CUDA " + release(driver) +
         ". Update the driver, or install a safeops built with CUDA " + release(driver) + " or earlier";
}

std::string about_the_gpu(int device, bool has_ptx) {
  const Capability capability(device);
  const std::string lack =
      "this build has no code for cuda:" + std::to_string(device) + " (compute capability " + capability.name() + ")";
  if (capability.major < kOldestMajor) return lack + ". safeops needs 7.0 or later";
  const std::string rebuild = "build safeops again with TORCH_CUDA_ARCH_LIST=" + capability.name();
  if (!has_ptx) return lack + ". Install a wheel that covers it, or " + rebuild;
  return lack + ", and the NVIDIA driver (CUDA " + release(driver_version()) + ") cannot compile its PTX, as " +
         built_with() + ". Update the driver, or " + rebuild;
}

}  // namespace

std::string mismatch_advice(int status, int device) {
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver: return about_the_driver();
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidSymbol: return about_the_gpu(device, false);  // the symbol's module did not load
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilerNotFound: return about_the_gpu(device, true);
    default: return {};
  }
}

}  // namespace safeops::cuda
