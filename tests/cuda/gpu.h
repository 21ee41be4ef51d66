// The tests' own use of the CUDA driver, as a program with kernels would have. The driver is loaded on first
// use, and work goes on the thread's current stream. Thread-safe.
#pragma once

#include <cuda.h>

#include <mutex>
#include <vector>

#include "tests/agents/support.h"

namespace tensorcall::test {

// Throws if the driver has no such symbol.
void* driver_symbol(const char* name);
void check_driver(CUresult result, const char* name);

// These expand `function` before they quote it, since cuda.h renames some to their current versions.
#define DRIVER_QUOTE(name) #name
#define TRY_DRIVER(function, ...) \
  reinterpret_cast<decltype(&(function))>(driver_symbol(DRIVER_QUOTE(function)))(__VA_ARGS__)
#define DRIVER(function, ...) check_driver(TRY_DRIVER(function, __VA_ARGS__), #function)

bool is_driver_loaded();
int gpu_count();
bool is_stand_in();
// One of the stand-in's counters, for this process.
Int stand_in_count(const std::string& what);

#define REQUIRE_STAND_IN() \
  if (!is_stand_in()) GTEST_SKIP() << "only the stand-in driver has the counters and settings for this"
#define REQUIRE_TWO_GPUS() \
  if (gpu_count() < 2) GTEST_SKIP() << "this needs two GPUs"

// Makes a GPU's primary context current. The library is always called without one.
class OnGpu {
 public:
  explicit OnGpu(int index = 0);
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;
  ~OnGpu();
};

// Streams of cuda:0 that live for ever. A side stream does not wait for the default one.
enum class Stream : std::uint8_t { standard, side, other_side };
CUstream handle_of(Stream stream);

struct OnStream : CudaStreamScope {
  explicit OnStream(Stream stream) : CudaStreamScope(0, handle_of(stream)) {}
};

// Keeps what is queued next on cuda:0's current stream from running. A real driver runs all host functions on
// one thread, so a process may have one of these at a time. It may also make allocations, and work on other
// streams, wait for this one, so a test warms the pools first and asks for no such progress.
class Stall {
 public:
  Stall();
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
  ~Stall();

  void end() { gate_.open(); }

 private:
  CUstream stream_;
  Gate gate_;
};

// The user's own GPU memory. Its tensors are views, and it frees them all at its end, since freeing
// synchronises the device.
class UserMemory {
 public:
  UserMemory() = default;
  UserMemory(const UserMemory&) = delete;
  UserMemory& operator=(const UserMemory&) = delete;
  ~UserMemory();

  // A copy with the same strides.
  Tensor upload(const Tensor& host, int index = 0);

 private:
  std::mutex mutex_;
  std::vector<std::pair<int, CUdeviceptr>> allocations_;
};

CUdeviceptr address_of(const Tensor& tensor);
// These two only queue their work.
void queue_fill(const Tensor& tensor, float value);
void queue_copy(const Tensor& from, const Tensor& to);
// These wait for the current stream, and for no other.
void synchronize(int index = 0);
void write(const Tensor& host, const Tensor& to);
// A CPU tensor is returned as it is.
Tensor download(const Tensor& tensor);

Tensor filled(Int size, float value);
// Compares dtype, shape and elements with a CPU tensor's.
testing::AssertionResult matches(const Tensor& tensor, const Tensor& expected);

}  // namespace tensorcall::test
