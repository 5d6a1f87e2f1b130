// Apart, so that nothing else is compiled again for another toolkit.
#include "cpu/api.h"
#include "runtime/host.h"

namespace safeops::runtime {

BuildInfo build_info() {
  return {SAFEOPS_CUDA_VERSION, SAFEOPS_CUDA_ARCHITECTURES, __VERSION__, cpu::instruction_set()};
}

}  // namespace safeops::runtime
