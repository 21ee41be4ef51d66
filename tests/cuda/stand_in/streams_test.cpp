// The stand-in is strict about contexts, streams, events and capture.
#include <thread>

#include "support.h"

namespace stand_in::test {
namespace {

TEST(StandInContexts, CallsNeedCuInitAndAContextAndFailAfterAFork) {
  EXPECT_TRUE(Child([](Child&) {
                CUdeviceptr pointer = 0;
                EXPECT_EQ(cuMemAlloc(&pointer, 1), CUDA_ERROR_NOT_INITIALIZED);
                ::setenv("CUDA_VISIBLE_DEVICES", "", 1);
                EXPECT_EQ(cuInit(0), CUDA_ERROR_NO_DEVICE);
                start();
                EXPECT_TRUE(Child([](Child&) { EXPECT_EQ(cuInit(0), CUDA_ERROR_NOT_INITIALIZED); }).wait());
                std::thread([&] { EXPECT_EQ(cuMemAlloc(&pointer, 1), CUDA_ERROR_INVALID_CONTEXT); }).join();
                EXPECT_EQ(stand_in_cuda_count("contexts"), 1U);
              }).wait());
}

TEST(StandInStreams, AreIndependentUntilOneWaitsForAnEvent) {
  in_child([] {
    const CUdeviceptr word = allocate();
    CUstream writer = new_stream();
    CUstream reader = new_stream();
    CUevent written = new_event();
    EXPECT_OK(cuEventQuery(written));
    Gate gate(writer);
    EXPECT_OK(cuMemsetD32Async(word, 7, 1, writer));
    EXPECT_OK(cuEventRecord(written, writer));
    EXPECT_EQ(read_word(word, reader), kGarbageWord);
    EXPECT_EQ(cuEventQuery(written), CUDA_ERROR_NOT_READY);

    EXPECT_OK(cuStreamWaitEvent(reader, written, 0));
    EXPECT_OK(cuEventRecord(written, nullptr));  // The wait keeps to the earlier record.
    EXPECT_OK(cuEventSynchronize(written));
    EXPECT_EQ(cuStreamQuery(reader), CUDA_ERROR_NOT_READY);
    gate.open();
    EXPECT_EQ(read_word(word, reader), 7U);
  });
}

TEST(StandInStreams, CanIgnoreEvents) {
  const auto test = [] {
    CUstream blocked = new_stream();
    CUevent event = new_event();
    Gate gate(blocked);
    EXPECT_OK(cuEventRecord(event, blocked));
    EXPECT_OK(cuEventQuery(event));
    EXPECT_OK(cuStreamWaitEvent(nullptr, event, 0));
    EXPECT_OK(cuStreamSynchronize(nullptr));
    gate.open();
    EXPECT_OK(cuCtxSynchronize());
  };
  in_child(test, {{"STAND_IN_CUDA_IGNORES", "event_waits, event_queries"}});
}

TEST(StandInStreams, TheLegacyOneAndBlockingOnesWaitForEachOther) {
  in_child([] {
    const CUdeviceptr word = allocate();
    CUstream first = new_stream(CU_STREAM_DEFAULT);
    Gate gate(first);
    EXPECT_OK(cuMemsetD32Async(word, 1, 1, first));
    EXPECT_OK(cuMemsetD32Async(word, 2, 1, nullptr));
    EXPECT_OK(cuMemsetD8Async(word, 3, 2, CU_STREAM_PER_THREAD));
    for (int i = 0; i < 5; ++i) EXPECT_EQ(read_word(word, new_stream()), kGarbageWord);
    gate.open();
    EXPECT_EQ(read_word(word), 0x0303U);
  });
}

TEST(StandInStreams, DelayTheirWorkAndLetTheProcessExitMeanwhile) {
  const auto test = [] {
    start({{"STAND_IN_CUDA_DELAY_US", "3600000000"}});
    cuMemsetD32Async(allocate(), 1, 1, nullptr);
    std::exit(cuStreamQuery(nullptr) == CUDA_ERROR_NOT_READY ? 0 : 1);
  };
  EXPECT_EXIT(test(), testing::ExitedWithCode(0), "");
}

TEST(StandInStreams, RefuseEventsOfAnotherContext) {
  in_child([] {
    CUevent event = new_event();
    use_device(1);
    EXPECT_EQ(cuEventRecord(event, nullptr), CUDA_ERROR_INVALID_HANDLE);
    EXPECT_OK(cuStreamWaitEvent(nullptr, event, 0));
  });
}

TEST(StandInStreams, AbortOnDestroyedHandlesAndOnCallsFromHostFunctions) {
  const auto stale = [] {
    CUevent event = new_event();
    cuEventDestroy(event);
    cuEventQuery(event);
  };
  expect_death(stale, "cuEventQuery breaks a rule: the handle was destroyed");
  const auto nested = [] {
    const CUhostFn query = [](void*) { cuStreamQuery(nullptr); };
    cuLaunchHostFunc(nullptr, query, nullptr);
    cuCtxSynchronize();
  };
  expect_death(nested, "a host function must not call CUDA");
}

TEST(StandInCapture, IsSpoiledByAnotherThreadUnlessItsModeIsRelaxed) {
  in_child([] {
    CUstream stream = new_stream();
    CUevent event = new_event();
    const auto capture_beside = [&](CUstreamCaptureMode mode, CUresult expected) {
      EXPECT_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
      std::thread([&] {
        EXPECT_OK(cuThreadExchangeStreamCaptureMode(&mode));
        EXPECT_EQ(cuEventQuery(event), expected);
      }).join();
      CUgraph graph = nullptr;
      return cuStreamEndCapture(stream, &graph);
    };
    EXPECT_OK(capture_beside(CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_SUCCESS));
    EXPECT_EQ(capture_beside(CU_STREAM_CAPTURE_MODE_GLOBAL, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED),
              CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  });
}

TEST(StandInCapture, RunsNothingAndBarsTheLegacyStream) {
  in_child([] {
    const CUdeviceptr word = allocate();
    CUstream stream = new_stream(CU_STREAM_DEFAULT);
    CUstreamCaptureStatus status{};
    CUgraph graph = nullptr;
    EXPECT_OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    EXPECT_OK(cuMemsetD32Async(word, 1, 1, stream));
    EXPECT_EQ(cuStreamIsCapturing(nullptr, &status), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    EXPECT_OK(cuStreamIsCapturing(stream, &status));
    EXPECT_EQ(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
    EXPECT_OK(cuStreamEndCapture(stream, &graph));
    EXPECT_EQ(read_word(word), kGarbageWord);
  });
}

}  // namespace
}  // namespace stand_in::test
