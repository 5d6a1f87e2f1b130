// `planted_bugs NAME buggy` must be caught, and `planted_bugs NAME mended` must pass.
#include <cstdio>
#include <map>

#include "device_array.h"

using safeops::cuda::check;

namespace {

template <class... Parameters, class... Arguments>
void run(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, cudaStream_t stream,
         Arguments... arguments) {
  const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), 0, stream, nullptr, 0};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching");
  check(cudaDeviceSynchronize(), "running");
}

__global__ void fill_kernel(unsigned* out, int last) {
  if (static_cast<int>(threadIdx.x) <= last) out[threadIdx.x] = 1;
}

__global__ void wide_store_kernel(unsigned* out, int offset) {
  if (threadIdx.x == 0) *reinterpret_cast<uint4*>(out + offset) = uint4{1, 2, 3, 4};
}

__global__ void count_kernel(unsigned* out, bool is_buggy) {
  if (is_buggy) {
    *out += 1;
  } else {
    atomicAdd(out, 1u);
  }
}

__global__ void neighbour_kernel(unsigned* out, bool is_buggy) {
  out[threadIdx.x] = threadIdx.x;
  if (!is_buggy) __syncthreads();
  out[64 + threadIdx.x] = out[63 - threadIdx.x];
}

__global__ void shared_kernel(unsigned* out, bool is_buggy) {
  __shared__ unsigned slots[64];
  slots[threadIdx.x] = threadIdx.x;
  if (!is_buggy) __syncthreads();
  out[blockIdx.x * 64 + threadIdx.x] = slots[63 - threadIdx.x];
}

__global__ void vote_kernel(bool is_buggy) {
  if (is_buggy && threadIdx.x == 5) return;
  static_cast<void>(__any_sync(0xffffffffu, false));
}

__global__ void barrier_kernel(bool is_buggy) {
  if (is_buggy && threadIdx.x % 2 == 0) {
    __syncthreads();
    return;
  }
  __syncthreads();
}

__global__ void far_row_kernel(char* table, int row, int width, bool is_buggy) {
  if (threadIdx.x == 0) table[is_buggy ? row * width : int64_t{row} * width] = 1;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: planted_bugs NAME buggy|mended");
  const bool is_buggy = std::string(argv[2]) == "buggy";
  const cudaStream_t stream = current_stream();
  const DeviceArray<unsigned> array(std::vector<unsigned>(128));
  unsigned* const out = array.data();
  const auto mapped_word = [] {
    std::pair<unsigned*, unsigned*> views;
    cudaHostAlloc(&views.first, 4, cudaHostAllocMapped);
    cudaHostGetDevicePointer(&views.second, views.first, 0);
    *views.first = 0;
    return views;
  };

  const std::map<std::string, std::function<void()>> programs = {
      {"one_past_the_end", [&] { run(fill_kernel, 1, 256, stream, out, is_buggy ? 128 : 127); }},
      {"misaligned_vector", [&] { run(wide_store_kernel, 1, 32, stream, out, is_buggy ? 1 : 4); }},
      {"plain_increment", [&] { run(count_kernel, 2, 32, stream, out, is_buggy); }},
      {"missing_barrier", [&] { run(neighbour_kernel, 1, 64, stream, out, is_buggy); }},
      {"race_in_shared_memory", [&] { run(shared_kernel, 2, 64, stream, out, is_buggy); }},
      {"exit_before_vote", [&] { run(vote_kernel, 1, 32, stream, is_buggy); }},
      {"divergent_barrier", [&] { run(barrier_kernel, 1, 64, stream, is_buggy); }},
      {"empty_grid", [&] { run(fill_kernel, is_buggy ? 0 : 1, 32, stream, out, 0); }},
      {"oversized_block", [&] { run(fill_kernel, 1, is_buggy ? 2048 : 1024, stream, out, 0); }},
      {"stream_zero", [&] { run(fill_kernel, 1, 32, is_buggy ? nullptr : stream, out, 0); }},
      {"other_devices_stream", [&] { run(fill_kernel, 1, 32, sim::stream(is_buggy, 0), out, 0); }},
      {"other_devices_memory",
       [&] {
         cudaSetDevice(is_buggy);
         run(fill_kernel, 1, 32, current_stream(), out, 0);
       }},
      {"host_reads_device_memory", [&] { std::printf("%u\n", is_buggy ? out[0] : array.read()[0]); }},
      {"atomic_on_host_memory",
       [&] { run(count_kernel, 1, 32, stream, is_buggy ? mapped_word().second : out, false); }},
      {"flag_read_without_waiting",
       [&] {
         const auto [host, device] = mapped_word();
         const cudaLaunchConfig_t config{dim3(1), dim3(32), 0, stream, nullptr, 0};
         check(cudaLaunchKernelEx(&config, fill_kernel, device, 0), "launching");
         if (!is_buggy) cudaStreamSynchronize(stream);
         if (*host == 0) throw std::runtime_error("the flag is not set");
       }},
      {"offset_in_32_bits",
       [&] {
         char* table = nullptr;
         check(cudaMalloc(&table, size_t{6} << 30), "allocating");
         run(far_row_kernel, 1, 32, stream, table, 5 << 20, 1024, is_buggy);
       }},
  };
  programs.at(argv[1])();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
