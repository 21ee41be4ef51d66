// For the stand-in's own tests. The test program never starts the driver: each test does, in a child, since
// the settings are read once and a broken rule aborts.
#pragma once

#include <cuda.h>

#include <cstdlib>
#include <functional>
#include <future>
#include <map>
#include <string>

#include <gtest/gtest.h>

#include "stand_in.h"
#include "tests/core/child.h"

#define EXPECT_OK(call) EXPECT_EQ(call, CUDA_SUCCESS)

namespace stand_in::test {

using tensorcall::test::Child;
using Variables = std::map<std::string, std::string>;

inline void use_device(CUdevice device) {
  CUcontext context = nullptr;
  EXPECT_OK(cuDevicePrimaryCtxRetain(&context, device));
  EXPECT_OK(cuCtxSetCurrent(context));
}

inline void start(const Variables& variables = {}) {
  ::unsetenv("CUDA_VISIBLE_DEVICES");
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
  EXPECT_OK(cuInit(0));
  use_device(0);
}

inline void in_child(const std::function<void()>& test, const Variables& variables = {}) {
  EXPECT_TRUE(Child([&](Child&) {
                start(variables);
                test();
              }).wait());
}

inline void expect_death(const std::function<void()>& test, const char* message) {
  EXPECT_DEATH((start(), test()), message);
}

inline CUstream new_stream(unsigned flags = CU_STREAM_NON_BLOCKING) {
  CUstream stream = nullptr;
  EXPECT_OK(cuStreamCreate(&stream, flags));
  return stream;
}

inline CUevent new_event() {
  CUevent event = nullptr;
  EXPECT_OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  return event;
}

inline CUdeviceptr allocate(std::size_t size = sizeof(unsigned)) {
  CUdeviceptr pointer = 0;
  EXPECT_OK(cuMemAlloc(&pointer, size));
  return pointer;
}

inline unsigned read_word(CUdeviceptr pointer, CUstream stream = nullptr) {
  unsigned word = 0;
  EXPECT_OK(cuMemcpyDtoHAsync(&word, pointer, sizeof word, stream));
  return word;
}

inline constexpr unsigned kGarbageWord = 0xa5a5a5a5;

// Holds a stream up until it is opened.
class Gate {
 public:
  explicit Gate(CUstream stream) { EXPECT_OK(cuLaunchHostFunc(stream, &Gate::pass, this)); }
  void open() { opened_.set_value(); }

 private:
  static void pass(void* gate) { static_cast<Gate*>(gate)->opening_.wait(); }

  std::promise<void> opened_;
  std::future<void> opening_ = opened_.get_future();
};

}  // namespace stand_in::test
