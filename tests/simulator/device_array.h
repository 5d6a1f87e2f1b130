// Device memory for the C++ tests.
#pragma once

#include <vector>

#include "cuda/launch.cuh"
#include "simulator.h"

inline cudaStream_t current_stream(int number = 0) {
  int device = 0;
  cudaGetDevice(&device);
  return sim::stream(device, number);
}

template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(const std::vector<T>& values) : size_(values.size()) {
    safeops::cuda::check(cudaMalloc(&data_, size_ * sizeof(T)), "allocating");
    write(values);
  }
  DeviceArray(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  T* data() const { return data_; }
  char* bytes() const { return reinterpret_cast<char*>(data_); }

  void write(const std::vector<T>& values) { copy(data_, values.data()); }
  std::vector<T> read() const {
    std::vector<T> values(size_);
    copy(values.data(), data_);
    return values;
  }

 private:
  void copy(T* to, const T* from) const {
    if (size_ == 0) return;
    safeops::cuda::check(cudaMemcpyAsync(to, from, size_ * sizeof(T), cudaMemcpyDefault, current_stream()), "copying");
    safeops::cuda::check(cudaStreamSynchronize(current_stream()), "copying");
  }

  size_t size_;
  T* data_ = nullptr;
};
