// Takes the place of the rest of this folder in a CPU-only build.
#include <stdexcept>

#include "core/gpu.h"

namespace safeops::cuda {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(
      "safeops: got a CUDA tensor, but this safeops was built for the CPU only. Install a CUDA wheel (its version "
      "ends like +cu128), or build it again with a CUDA toolkit (nvcc on PATH, or CUDA_HOME) and SAFEOPS_CUDA=1");
}

class AbsentGpu final : public Gpu {
  void open(int) const override { refuse(); }
  int architecture(int) const override { refuse(); }
  bool is_capturing(const Stream&) const override { refuse(); }
  size_t workspace_bytes(const Job&) const override { refuse(); }
  void enqueue(const Job&, const Stream&, const Slot&, char*) const override { refuse(); }
  int borrow_slot(int) const override { refuse(); }
  std::optional<Fault> wait(const Stream&, int) const override { refuse(); }
  std::vector<int> deferring_devices(bool) const override { return {}; }
  std::vector<Fault> drain(const Stream&) const override { refuse(); }
  void queue_census(const CensusJob&, const Stream&, int) const override { refuse(); }
  std::vector<Census> read_censuses(const Stream&, int) const override { refuse(); }
};

}  // namespace

const Gpu& gpu() {
  static const auto* const absent = new AbsentGpu;
  return *absent;
}

}  // namespace safeops::cuda
