// Lanes, between two ends that take each other for another machine.
#include <sys/socket.h>

#include <random>

#include <gmock/gmock.h>

#include "tests/transport/conformance.h"
#include "transport/lanes/lane_path.h"
#include "transport/tcp/tcp_transport.h"

namespace tensorcall::conformance {
namespace {

using transport::lanes::LaneSet;
using transport::lanes::LaneThreads;

// It does what an agent's handshakes do.
class LaneTransport final : public Transport {
 public:
  explicit LaneTransport(bool refuses_lanes = false) : refuses_lanes_(refuses_lanes) {}

  std::string name() const override { return "lanes"; }

  std::unique_ptr<Listener> listen(const Endpoint& /*where*/, OnAccept on_accept) override {
    auto listener = std::make_unique<Door>(std::move(on_accept));
    on_accept_ = listener->on_accept;
    return listener;
  }

  void connect(const Endpoint& /*where*/, OnConnect on_connect) override {
    const auto on_accept = on_accept_.lock();
    if (!on_accept) return on_connect(nullptr, "nothing listens");
    const auto accepted =
        std::make_shared<LaneSet>(LaneSet::Config{.threads = threads, .further_endpoints = further});
    const auto dial = [this, weak = std::weak_ptr(accepted)](const Endpoint& where,
                                                             const LaneSet::OnDialled& done) {
      dialled.push_back(where.host);
      const auto peer = weak.lock();
      if (refuses_lanes_ || !peer) return done(nullptr);
      const Pair lane(tcp_, tcp_, {.listen_host = "127.0.0.1"});
      sockets.push_back(lane.a->connection->arm({}).descriptor);
      peer->admit(std::move(lane.b->connection));
      done(std::move(lane.a->connection));
    };
    const auto dialling =
        std::make_shared<LaneSet>(LaneSet::Config{.threads = threads, .dialled = {"first"}, .dial = dial});
    const Pair pair(tcp_, tcp_, {.listen_host = "127.0.0.1"});
    (*on_accept)(lane_route(accepted).open(std::move(pair.b->connection)));
    on_connect(lane_route(dialling).open(std::move(pair.a->connection)), {});
  }

  const std::shared_ptr<LaneThreads> threads = std::make_shared<LaneThreads>();
  std::vector<Endpoint> further;
  std::vector<std::string> dialled;
  std::vector<int> sockets;

 private:
  struct Door final : Listener {
    explicit Door(OnAccept callback) : on_accept(std::make_shared<OnAccept>(std::move(callback))) {}
    Endpoint endpoint() const override { return {}; }

    const std::shared_ptr<OnAccept> on_accept;
  };

  const bool refuses_lanes_;
  core::EventLoop loop_;
  transport::TcpTransport tcp_{loop_};
  std::weak_ptr<OnAccept> on_accept_;
};

INSTANTIATE_TEST_SUITE_P(Lanes, Conformance,
                         testing::Values(Subject{.make = [] { return std::make_shared<LaneTransport>(); },
                                                 .overtakes = true,
                                                 .places = true}));

class LanesTest : public testing::Test {
 protected:
  static std::size_t count(const End& end) { return end.connection->lanes().size(); }

  Pair with_open_lanes(std::size_t lanes = 8) {
    Pair pair(transport, transport);
    EXPECT_TRUE(arrived({large}, pair.transfer({large})));
    pair.run([&] { return count(*pair.a) == lanes && count(*pair.b) == lanes; });
    return pair;
  }

  long free_permits() const {
    std::vector<std::shared_ptr<void>> taken;
    while (auto permit = transport.threads->take_permit()) taken.push_back(std::move(permit));
    return std::ssize(taken);
  }

  LaneTransport transport;
  const Frame large = frame_of(100, {5 * kMiB + 3, 0, 17, 3 * kMiB});
};

TEST_F(LanesTest, OpenForBulkCloseWhenIdleAndOpenAgainForEitherEnd) {
  const long permits = free_permits();
  Pair pair = with_open_lanes();
  EXPECT_EQ(free_permits(), permits - 16);
  for (int second = 0; second < 5; ++second) pair.a->connection->trim();
  pair.run([&] { return free_permits() == permits; });
  std::swap(pair.a, pair.b);
  EXPECT_TRUE(arrived({large}, pair.transfer({large})));
  pair.run([&] { return count(*pair.a) == 8; });
}

TEST_F(LanesTest, NoneOpensForSmallerFrames) {
  const Pair pair(transport, transport);
  EXPECT_EQ(pair.transfer({frame_of(8, {600 * kKiB}), frame_of(8, {100})}).size(), 2);
  EXPECT_THAT(transport.dialled, testing::IsEmpty());
}

TEST_F(LanesTest, AreSpreadOverTheAcceptorsInterfaces) {
  transport.further = {{"second", 1}};
  with_open_lanes(16);
  EXPECT_EQ(std::ranges::count(transport.dialled, "second"), 8);
}

TEST_F(LanesTest, FramesArriveWithoutThemIfNoneCanOpen) {
  LaneTransport refusing(true);
  const Pair pair(refusing, refusing);
  for (int second = 0; second < 4; ++second) {
    EXPECT_TRUE(arrived({large, large}, pair.transfer({large, large})));
    pair.a->connection->trim();
  }
  EXPECT_EQ(refusing.dialled.size(), 8);
}

TEST_F(LanesTest, FramesAreWholeWhileLanesComeAndGoAndOthersAreCancelled) {
  std::mt19937 random(1);
  const Pair pair = with_open_lanes();
  for (int round = 0; round < 20; ++round) {
    Frame joined = frame_of(8, {kMiB + random() % kMiB, 0, 2 * kMiB, random() % 100});
    joined.parts[2].continues = true;
    std::vector expected = {joined};
    for (int second = 0; round % 3 == 0 && second < 5; ++second) pair.b->connection->trim();
    const std::uint64_t doomed = pair.a->send(large);
    const std::uint64_t kept = pair.a->send(joined);
    for (auto steps = random() % 20; steps != 0; --steps) (steps % 2 == 0 ? pair.a : pair.b)->step();
    pair.a->connection->detach(kept);
    if (!pair.a->connection->cancel(doomed, pair.a->finished)) expected.push_back(large);
    pair.run([&] { return pair.b->received.size() >= expected.size() && pair.a->held() == 0; });
    ASSERT_TRUE(arrived(expected, std::exchange(pair.b->received, {})));
  }
}

// The peer reads nothing meanwhile, so the socket fills up within some announcement. That one has begun if it
// is long, and is in its last chunk if it is short. Those behind it have not begun.
TEST_F(LanesTest, AFrameIsDroppedUncopiedThoughItsAnnouncementHasNotLeft) {
  const Pair pair = with_open_lanes();
  for (const std::size_t head : {900 * kKiB, 12 * kMiB}) {
    const Frame doomed = frame_of(head, {16 * kMiB, 16 * kMiB, 16 * kMiB});
    std::vector<std::uint64_t> tickets;
    for (std::size_t sent = 0; sent < 20 * kMiB; sent += head) {
      tickets.push_back(pair.a->send(doomed));
      pair.a->step();
    }
    for (const std::uint64_t ticket : tickets)
      EXPECT_TRUE(pair.a->connection->cancel(ticket, pair.a->finished));
    EXPECT_EQ(pair.a->held(), 0);
    EXPECT_TRUE(arrived({large}, pair.transfer({large})));
  }
  // Lanes close only once no announced frame is missing.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (count(*pair.b) != 0 && std::chrono::steady_clock::now() < deadline) {
    pair.b->connection->trim();
    pair.a->step(), pair.b->step();
  }
  EXPECT_EQ(count(*pair.b), 0);
}

TEST_F(LanesTest, OneThatIsCutEndsTheConnectionAtBothEnds) {
  Pair pair = with_open_lanes();
  for (int i = 0; i < 8; ++i) pair.a->send(large);
  pair.run([&] { return !pair.b->received.empty(); });
  for (const int socket : transport.sockets) ::shutdown(socket, SHUT_RDWR);
  for (std::unique_ptr<End>* end : {&pair.b, &pair.a}) {
    const auto go_on = [&] {
      pair.b ? pair.run([] { return false; }) : End::run({pair.a.get()}, [] { return false; });
    };
    EXPECT_THROW(go_on(), PeerLostError);
    for (const Frame& frame : (*end)->received) EXPECT_TRUE(arrived({large}, {frame}));
    end->reset();
  }
}

TEST_F(LanesTest, WhatHasLeftArrivesThoughTheConnectionClosesFirst) {
  Pair pair = with_open_lanes();
  const Frame frame = frame_of(8, {2 * kMiB});
  pair.a->send(frame);
  while (pair.a->held() != 0) pair.a->step(), pair.b->step();
  pair.a.reset();
  EXPECT_THROW(End::run({pair.b.get()}, [] { return false; }), PeerLostError);
  EXPECT_TRUE(arrived({frame}, pair.b->received));
}

TEST_F(LanesTest, AFramePastTheLimitsGetsNoMemory) {
  const Pair pair = with_open_lanes();
  pair.b->intake.limits.max_message_bytes = kMiB;
  pair.b->intake.allocate = [](std::size_t size, Device /*device*/) {
    EXPECT_LT(size, kMiB);
    return Buffer::allocate(size);
  };
  EXPECT_THROW(pair.transfer({large}), SerializationError);
}

// The receiver has not been told of the frame at first, so it reads no stripe.
TEST(Lane, RetriesOnlyWhileItsSocketHoldsUnsentBytes) {
  using transport::lanes::Exchange;
  using transport::lanes::Lane;
  core::EventLoop loop;
  transport::TcpTransport tcp(loop);
  const Pair pair(tcp, tcp, {.listen_host = "127.0.0.1"});
  const auto sending = std::make_shared<Exchange>();
  const auto receiving = std::make_shared<Exchange>();
  const Frame frame = frame_of(8, {16 * kMiB});
  Lane sender(std::move(pair.a->connection), sending, nullptr, kNoTimeout);
  Lane receiver(std::move(pair.b->connection), receiving, nullptr, kNoTimeout);
  const auto step_until = [&](auto done) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
    while (!done()) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      for (Lane* lane : {&sender, &receiver}) {
        pollfd wanted{.revents = POLLIN};
        lane->step(wanted);
      }
    }
    return true;
  };
  sending->departures.add(1, frame);
  sending->departures.release(1);
  EXPECT_TRUE(step_until([&] { return sender.retry_unsent(); }));

  const Pair wire(tcp, tcp, {.listen_host = "127.0.0.1"});
  receiving->arrivals.on_announcement(wire.transfer({transport::lanes::announcement_of(1, frame)})[0], {});
  std::vector<Frame> whole;
  EXPECT_TRUE(step_until([&] { return receiving->arrivals.take_whole(whole), !whole.empty(); }));
  EXPECT_TRUE(arrived({frame}, whole));
  EXPECT_FALSE(sender.retry_unsent());
}

}  // namespace
}  // namespace tensorcall::conformance
