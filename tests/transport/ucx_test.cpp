// Joins UCX to the conformance suite, and tests what loading it and renewing its workers must not break.
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <future>

#include <gmock/gmock.h>

#include <tensorcall/error.h>

#include "tests/transport/opened_transport.h"
#include "transport/tcp/tcp_transport.h"
#include "transport/ucx/ucx_transport.h"

namespace tensorcall::conformance {
namespace {

std::shared_ptr<Transport> make_ucx() {
  struct Owner {
    core::EventLoop loop;
    std::shared_ptr<Transport> transport = transport::make_ucx_transport(
        std::make_shared<transport::TcpTransport>(loop),
        [](LogLevel /*level*/, const std::string& line) { ADD_FAILURE() << line; });
  };
  const auto owner = std::make_shared<Owner>();
  return {owner, owner->transport.get()};
}

// ./dev rdma names the lane that must be in use.
void open_workers(const Pair& pair) {
  pair.run([&] { return !pair.a->connection->lanes().empty() && !pair.b->connection->lanes().empty(); });
  if (const char* lane = std::getenv("TENSORCALL_TEST_LANE")) {
    EXPECT_THAT(pair.a->connection->lanes(), testing::Contains(lane));
  }
}

INSTANTIATE_TEST_SUITE_P(UcxUnopened, Conformance,
                         testing::Values(Subject{
                             .make = make_ucx, .listen_host = "127.0.0.1", .overtakes = true}));
INSTANTIATE_TEST_SUITE_P(Ucx, Conformance,
                         testing::Values(Subject{
                             .make =
                                 [] { return std::make_shared<OpenedTransport>(make_ucx(), open_workers); },
                             .overtakes = true}));

class UcxPair : public testing::Test {
 protected:
  void SetUp() override { open_workers(pair); }

  void expect_both_ways() const {
    const std::vector<Frame> frames = {frame_of(8), frame_of(8, {kMiB, 3, 100 * kKiB})};
    for (const Frame& frame : frames) pair.b->send(frame);
    EXPECT_TRUE(arrived(frames, pair.transfer(frames)));
    pair.run([&] { return pair.a->received.size() == frames.size() && pair.b->held() == 0; });
    EXPECT_TRUE(arrived(frames, std::exchange(pair.a->received, {})));
  }

  const std::shared_ptr<Transport> ucx = make_ucx();
  const Pair pair{*ucx, *ucx, kLoopback};
};

// Those whose handler lies in one of UCX's libraries. This library has one of its own.
std::vector<int> signals_taken_by_ucx() {
  std::vector<int> taken;
  for (int signal = 1; signal < SIGSYS; ++signal) {
    struct sigaction action {};
    ::sigaction(signal, nullptr, &action);
    Dl_info owner{};
    const bool is_known = ::dladdr(reinterpret_cast<void*>(action.sa_handler), &owner) != 0;
    if (is_known && std::string_view(owner.dli_fname).find("/libuc") != std::string_view::npos)
      taken.push_back(signal);
  }
  return taken;
}

// The start of the functions that UCX would patch.
std::vector<std::uintptr_t> hooked_code() {
  std::vector<std::uintptr_t> words;
  for (const void* code : {reinterpret_cast<void*>(&::mmap), reinterpret_cast<void*>(&::munmap)})
    std::memcpy(&words.emplace_back(), code, sizeof(std::uintptr_t));
  return words;
}

const std::vector<std::uintptr_t> kCodeAtStart = hooked_code();

TEST_F(UcxPair, LeavesSignalsCodeAndTheEnvironmentAlone) {
  expect_both_ways();
  EXPECT_EQ(signals_taken_by_ucx(), std::vector<int>());
  EXPECT_EQ(hooked_code(), kCodeAtStart);
  EXPECT_EQ(std::getenv("UCX_DEBUG_SIGNO"), nullptr);
}

TEST_F(UcxPair, AChildReadsWhatIsBeingSentAndIsRefusedUcxWhileItsParentCarriesOn) {
  const Frame frame = frame_of(8, {2 * kMiB});
  const Buffer copy = Buffer::copy_of(frame.parts[0].buffer.bytes());
  pair.a->send(frame);
  pair.a->step();
  const pid_t child = ::fork();
  if (child == 0) {
    if (std::memcmp(copy.data(), frame.parts[0].buffer.data(), copy.size()) != 0) ::_exit(1);
    try {
      transport::load_ucx();
    } catch (const Error& error) {
      ::_exit(std::strstr(error.what(), "forked") != nullptr ? 0 : 2);
    }
    ::_exit(3);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  pair.run([&] { return !pair.b->received.empty(); });
  EXPECT_TRUE(arrived({frame}, std::exchange(pair.b->received, {})));
  expect_both_ways();
}

TEST_F(UcxPair, RenewingTheWorkersLosesNoFrameInEitherDirectionAndLeaksNoDescriptor) {
  const auto descriptors = [] {
    return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd"));
  };
  const auto before = descriptors();
  for (int round = 0; round < 6; ++round) {
    const std::vector<Frame> frames = {frame_of(8), frame_of(8, {kMiB}), frame_of(9, {30 * kKiB})};
    std::uint64_t ticket = 0;
    for (End* end : {pair.b.get(), pair.a.get()}) {
      for (const Frame& frame : frames) ticket = end->send(frame);
      end->connection->flush(end->finished);
    }
    // The peer does not move, so only the end of the worker takes the memory back.
    pair.a->connection->detach(ticket - 1);
    EXPECT_THAT(pair.a->connection->lanes(), testing::IsEmpty());
    if (round % 2 == 0) pair.b->connection->detach(pair.b->send({}) - 2);
    const std::size_t extra = round % 2 == 0 ? 1 : 0;
    pair.run([&] {
      return pair.a->received.size() == frames.size() + extra && pair.b->received.size() == frames.size() &&
             pair.a->held() + pair.b->held() == 0;
    });
    std::erase_if(pair.a->received, [](const Frame& frame) { return frame.size() == 0; });
    for (End* end : {pair.a.get(), pair.b.get()})
      EXPECT_TRUE(arrived(frames, std::exchange(end->received, {})));
    open_workers(pair);
  }
  // UCX's tcp may not yet have closed the second socket of a pair that dialled each other at once. A leak
  // would be of one a round at least.
  EXPECT_LT(descriptors(), before + 6);
}

TEST_F(UcxPair, AFrameThatIsDetachedStraightAwayLeavesTheWorkerOpen) {
  const Frame frame = frame_of(8, {5 * kMiB});
  pair.a->connection->detach(pair.a->send(frame));
  EXPECT_THAT(pair.a->connection->lanes(), testing::Not(testing::IsEmpty()));
  pair.run([&] { return !pair.b->received.empty(); });
  EXPECT_TRUE(arrived({frame}, pair.b->received));
}

TEST_F(UcxPair, AFrameThatIsCancelledHalfwayNeverArrives) {
  const std::uint64_t ticket = pair.a->send(frame_of(8, {12 * kMiB}));
  pair.a->step();
  EXPECT_TRUE(pair.a->connection->cancel(ticket, pair.a->finished));
  expect_both_ways();
}

TEST(Ucx, SaysNothingUntilThePeerIsTrusted) {
  const auto ucx = make_ucx();
  core::EventLoop loop;
  transport::TcpTransport tcp(loop);
  std::promise<std::unique_ptr<Connection>> accepted;
  const auto listener =
      ucx->listen({"127.0.0.1"}, [&](auto connection) { accepted.set_value(std::move(connection)); });
  End stranger(dial(tcp, listener->endpoint()).connection);
  End member(accepted.get_future().get());
  const Frame frame = frame_of(8, {100});
  for (End* end : {&stranger, &member}) end->send(frame);
  End::run({&stranger, &member}, [&] { return !stranger.received.empty() && !member.received.empty(); });
  while (member.step() || stranger.step()) {
  }
  EXPECT_TRUE(arrived({frame}, stranger.received));
  member.connection->on_trusted();
  End::run({&stranger, &member}, [&] { return stranger.received.size() == 2; });
}

}  // namespace
}  // namespace tensorcall::conformance
