// What each way of staging promises, on a connection to itself that moves only when the test polls it.
// CMakeLists.txt runs these on a stand-in GPU of 256 MiB, whose window is 16 MiB.

#include <future>
#include <semaphore>

#include "tests/cuda/gpu.h"
#include "transport/cuda/cuda_transport.h"
#include "transport/self/self_connection.h"

namespace tensorcall::test::staging_test {
namespace {

using core::Staging;

constexpr Int kMiB = 1 << 20;
constexpr Int kWindow = 16 * kMiB;
// Floats. The window's slices do not divide them.
constexpr Int kLarge = 40 * kMiB / sizeof(float) + 3;
constexpr Int kSmall = 1000;

// The connection of a transport to itself.
class Loop {
 public:
  Loop(const transport::CudaTransport& cuda, const std::string& peer)
      : connection_(cuda.route_to(peer, counters_, [](const std::function<void()>& work) { work(); })
                        .open(std::make_unique<transport::SelfConnection>(pool_))) {}

  Connection* operator->() const noexcept { return connection_.get(); }

  // Returns the ticket.
  std::uint64_t send(Frame frame) {
    frame.ticket = ++last_ticket_;
    EXPECT_FALSE(connection_->send(frame, false));
    return last_ticket_;
  }

  // Takes one step at a time, and expects to be woken whenever it cannot.
  void poll_until(const std::function<bool()>& is_done) {
    while (!is_done()) {
      if (!has_work() && !woken_->try_acquire_for(kWaitLimit))
        throw std::runtime_error("the connection was not woken");
      connection_->flush(finished);
      Frame frame;
      if (connection_->receive(frame, {}) == Connection::Step::frame) arrived_.push_back(std::move(frame));
    }
  }

  bool has_work() const {
    return connection_->arm([woken = woken_] { woken->release(); }).now;
  }

  // The first buffer of the next frame.
  Tensor receive() {
    poll_until([&] { return !arrived_.empty(); });
    Frame frame = std::move(arrived_.front());
    arrived_.pop_front();
    detail::Ref<core::Arriving>::to(dynamic_cast<core::Arriving&>(*frame.parts[0].buffer.storage()))
        ->land(frame);
    const Buffer& buffer = frame.parts[0].buffer;
    return {buffer, DType::float32, {buffer.size() / sizeof(float)}};
  }

  std::uint64_t sent(CudaPath path) const {
    PeerStats stats;
    counters_->add_to(stats);
    return stats.sent.cuda_tensors(path);
  }

  std::vector<Frame> finished;

 private:
  core::BufferPool pool_;
  const std::shared_ptr<transport::cuda::PathCounters> counters_ =
      std::make_shared<transport::cuda::PathCounters>();
  const std::shared_ptr<std::counting_semaphore<>> woken_ = std::make_shared<std::counting_semaphore<>>(0);
  const std::unique_ptr<Connection> connection_;
  std::deque<Frame> arrived_;
  std::uint64_t last_ticket_ = 0;
};

Int free_bytes() {
  const OnGpu gpu;
  std::size_t free = 0;
  std::size_t total = 0;
  DRIVER(cuMemGetInfo, &free, &total);
  return static_cast<Int>(free);
}

// Leaves only so much of the GPU free, for as long as it lives.
class Ballast {
 public:
  explicit Ballast(Int room) { DRIVER(cuMemAlloc, &address_, free_bytes() - room); }
  Ballast(const Ballast&) = delete;
  Ballast& operator=(const Ballast&) = delete;
  ~Ballast() { TRY_DRIVER(cuMemFree, address_); }

 private:
  OnGpu gpu_;
  CUdeviceptr address_ = 0;
};

class Staged : public testing::TestWithParam<CudaPath> {
 protected:
  ~Staged() override { cuda.close(); }

  static Options options() {
    Options options;
    options.name = "self";
    options.transports = {};
    return options;
  }

  void SetUp() override {
    // Earlier tests' memory is freed on another thread.
    ASSERT_TRUE(eventually([] { return free_bytes() == 256 * kMiB; }));
  }

  Frame staged(const Tensor& tensor, Staging staging) const {
    Frame frame{.head = {std::byte{1}}, .parts = {{tensor.buffer()}}};
    cuda.stage(frame, staging);
    return frame;
  }

  // Polls until the first bytes of a frame have been read.
  void begin() {
    const auto moved = [] { return stand_in_count("copied_bytes") + stand_in_count("host_bytes"); };
    loop.poll_until([&, before = moved()] { return moved() != before; });
  }

  // Changes a tensor on a stream that nothing waits for.
  static void scribble(const Tensor& tensor) {
    const OnStream scope(Stream::other_side);
    queue_fill(tensor, -1);
    synchronize();
  }

  UserMemory memory;
  OnStream scope{Stream::side};
  const Tensor host = pattern(kLarge);
  const std::string peer = GetParam() == CudaPath::host ? "other" : "self";
  transport::CudaTransport cuda{options()};
  Loop loop{cuda, peer};
};
INSTANTIATE_TEST_SUITE_P(, Staged, testing::Values(CudaPath::same_process, CudaPath::host),
                         [](const auto& each) { return each.param == CudaPath::host ? "host" : "mapped"; });

TEST_P(Staged, ASenderThatWaitsTakesOnlyAWindow) {
  Frame frame = staged(memory.upload(host), Staging::while_sender_waits);
  EXPECT_EQ(cuda.pool_bytes(), kWindow);
  const Int through_host = stand_in_count("host_bytes");
  loop.send(std::move(frame));
  const Tensor received = loop.receive();
  EXPECT_EQ(stand_in_count("host_bytes") == through_host, GetParam() != CudaPath::host);
  EXPECT_TRUE(matches(received, host));
  EXPECT_EQ(loop.sent(GetParam()), 1);
}

TEST_P(Staged, StagedAgainAtOnceItKeepsItsValues) {
  const Tensor source = memory.upload(host);
  Frame frame = staged(source, Staging::while_sender_waits);
  std::async(std::launch::async, [&] { cuda.stage(frame, Staging::at_once); }).get();
  queue_fill(source, -1);
  loop.send(std::move(frame));
  EXPECT_TRUE(matches(loop.receive(), host));
}

TEST_P(Staged, DetachedBehindItsStreamItKeepsItsValuesAndDoesNotWait) {
  const Tensor source = memory.upload(filled(kLarge, 1));
  Stall stall;
  queue_fill(source, 2);
  const std::uint64_t ticket = loop.send(staged(source, Staging::while_sender_waits));
  std::async(std::launch::async, [&] { loop->detach(ticket); }).get();
  queue_fill(source, 3);
  stall.end();
  EXPECT_TRUE(matches(loop.receive(), filled(kLarge, 2)));
}

TEST_P(Staged, DetachedHalfWayItKeepsItsValuesWithOrWithoutRoom) {
  const Tensor source = memory.upload(host);
  for (const bool has_room : {false, true}) {
    const std::uint64_t ticket = loop.send(staged(source, Staging::while_sender_waits));
    begin();
    {
      const auto ballast = has_room ? nullptr : std::make_unique<Ballast>(0);
      loop->detach(ticket);
    }
    scribble(source);
    EXPECT_TRUE(matches(loop.receive(), host)) << has_room;
    write(host, source);
  }
}

TEST_P(Staged, CancelledHalfWayItArrivesAsAnErrorAndTheNextIsWhole) {
  const Tensor source = memory.upload(host);
  const std::uint64_t ticket = loop.send(staged(source, Staging::while_sender_waits));
  begin();
  EXPECT_FALSE(loop->cancel(ticket, loop.finished));
  scribble(source);
  EXPECT_FAILS(DeviceError, "gave up", loop.receive());
  loop.poll_until([&] { return loop.finished.size() == 1; });
  loop.send(staged(source, Staging::while_sender_waits));
  EXPECT_TRUE(matches(loop.receive(), filled(kLarge, -1)));
}

TEST_P(Staged, WithNoRoomItSpillsInTheOrderOfItsStreamAndDoesNotWait) {
  const Tensor source = memory.upload(filled(kLarge, 1));
  Frame frame;
  {
    const Ballast ballast(30 * kMiB);
    Stall stall;
    queue_fill(source, 2);
    frame = staged(source, Staging::at_once);
    queue_fill(source, 3);
  }
  const Int pinned = stand_in_count("pinned_bytes");
  loop.send(std::move(frame));
  EXPECT_TRUE(matches(loop.receive(), filled(kLarge, 2)));
  loop.poll_until([&] { return !loop.finished.empty(); });
  loop.finished.clear();
  EXPECT_TRUE(eventually([&] { return stand_in_count("pinned_bytes") < pinned; }));
}

TEST_P(Staged, AFullGpuSendsThroughTheHostAndTheNextFrameIsProbedAgain) {
  const Tensor source = memory.upload(pattern(kSmall));
  for (const Staging staging : {Staging::at_once, Staging::while_sender_waits}) {
    const Ballast ballast(0);
    loop.send(staged(source, staging));
  }
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(matches(loop.receive(), pattern(kSmall)));
  EXPECT_EQ(loop.sent(CudaPath::host), 2);
  loop.send(staged(source, Staging::at_once));
  EXPECT_TRUE(matches(loop.receive(), pattern(kSmall)));
  EXPECT_EQ(loop.sent(CudaPath::same_process), GetParam() == CudaPath::host ? 0 : 1);
}

TEST_P(Staged, ASnapshotCanBeSentOftenFromAnyStreamAfterItsOriginalHasGone) {
  for (const Int size : {kSmall, kLarge}) {
    const Tensor source = memory.upload(filled(size, 1));
    auto owner = std::make_shared<int>();
    const std::weak_ptr<int> alive = owner;
    Stall stall;
    queue_fill(source, 2);
    const Frame snapshot =
        staged(Tensor(Buffer::adopt(source.data(), source.nbytes(), std::move(owner), source.device()),
                      source.dtype(), source.shape()),
               Staging::for_reuse);
    queue_fill(source, 3);
    for (const Staging staging : {Staging::at_once, Staging::while_sender_waits}) {
      Frame copy = snapshot;
      std::async(std::launch::async, [&] { cuda.stage(copy, staging); }).get();
      loop.send(std::move(copy));
    }
    stall.end();
    for (int i = 0; i < 2; ++i) {
      const Tensor received = loop.receive();
      EXPECT_TRUE(matches(received, filled(size, 2))) << size;
      queue_fill(received, 4);
    }
    EXPECT_TRUE(eventually([&] { return alive.expired(); }));
  }
}

// Nothing trims this pool.
TEST_P(Staged, TheMemoryOfALargeMessageIsFreedWithItsLastTensor) {
  const Tensor source = memory.upload(pattern(70 * kMiB / sizeof(float)));
  const Int before = free_bytes();
  loop.send(staged(source, Staging::at_once));
  loop.receive();
  EXPECT_TRUE(eventually([&] {
    loop.poll_until([&] { return !loop.has_work(); });
    loop.finished.clear();
    return free_bytes() == before;
  }));
}

// As the attempts of a retried call do.
TEST_P(Staged, AFrameThatWaitedOnOneConnectionWakesTheNextToo) {
  const Tensor source = memory.upload(filled(kSmall, 1));
  Loop next(cuda, peer);
  for (Loop* each : {&loop, &next}) {
    each->send(staged(source, Staging::at_once));
    each->receive();
  }
  Stall stall;
  const Frame frame = staged(source, Staging::at_once);
  const std::uint64_t ticket = loop.send(frame);
  loop.poll_until([&] { return !loop.has_work(); });
  EXPECT_TRUE(loop->cancel(ticket, loop.finished));

  const auto is_woken = std::make_shared<std::atomic<bool>>(false);
  next.send(frame);
  next->arm([is_woken] { *is_woken = true; });
  stall.end();
  EXPECT_TRUE(eventually([&] { return is_woken->load(); }));
  EXPECT_TRUE(matches(next.receive(), filled(kSmall, 1)));
}

}  // namespace
}  // namespace tensorcall::test::staging_test
