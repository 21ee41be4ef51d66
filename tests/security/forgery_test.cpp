// Handshakes that are replayed, reflected, relayed or changed, and forged addresses, against real agents.

#include <sstream>

#include <fmt/core.h>

#include "serde/control/control.h"
#include "serde/preamble.h"
#include "tests/security/wire.h"

namespace tensorcall::test {
namespace {

// The parameter says whether the agents use TLS.
class Handshakes : public testing::TestWithParam<bool> {
 protected:
  Options options(int rank) { return log_.of(with_tls(options_for(rank, 2, port_), GetParam())); }

  // The rendezvous of a group that has ended.
  Wiretap::Recording record() {
    const Wiretap tap;
    in_parallel(2, [&](int rank) { take_part(options(rank)); });
    return tap.recordings().at(0);
  }

  const Port port_;
  Log log_;
};

INSTANTIATE_TEST_SUITE_P(, Handshakes, testing::Bool(),
                         [](const auto& tls) { return tls.param ? "tls" : "plain"; });

TEST_P(Handshakes, ADialersThatIsReplayedFails) {
  const std::string recorded = record()[Relay::dialer];
  auto first = start(options(0));
  const Socket socket = Socket::dial(port_.number());
  socket.receive_frame();
  socket.send(recorded);
  const std::string answer = socket.receive_to_end();
  EXPECT_TRUE(GetParam() || greeting_in(answer).refused);
  EXPECT_TRUE(log_.gets(GetParam() ? "the handshake failed: TLS" : "different token"));
  take_part(options(1));
  first.get();
}

TEST_P(Handshakes, AnAcceptorsThatIsReplayedFails) {
  const std::string recorded = record()[Relay::acceptor];
  const Port elsewhere;
  Options own = options(1);
  own.rendezvous_port = elsewhere.number();
  std::future<void> second;
  {
    const Socket listener = Socket::listen(elsewhere.number());
    second = start(own);
    const Socket socket = listener.accept();
    socket.send(recorded);
    socket.receive_to_end();
  }
  if (!GetParam()) {
    EXPECT_FAILS(JoinError, "different token", second.get());
    return;
  }
  // It takes the broken TLS for a fault of the network, and goes on looking.
  own.rank = 0;
  take_part(own);
  second.get();
}

TEST_P(Handshakes, AnAcceptorsThatIsReflectedFails) {
  auto first = start(options(0));
  const Socket socket = Socket::dial(port_.number());
  socket.send(socket.receive_frame());
  if (GetParam()) socket.send("the acceptor now waits for TLS, and has said nothing to reflect");
  socket.receive_to_end();
  EXPECT_TRUE(log_.gets(GetParam() ? "the handshake failed: TLS" : "leads back to this agent"));
  take_part(options(1));
  first.get();
}

TEST(Handshake, ADialersOwnProofDoesNotPassForTheAcceptors) {
  const Port port;
  std::string proof;
  std::atomic<bool> armed = true;
  const Wiretap tap([&](Relay::From from, std::size_t offset, std::string& bytes) {
    if (!armed) return;
    if (from == Relay::dialer) proof = bytes;
    if (from == Relay::acceptor && offset != 0 && armed.exchange(false)) bytes = proof;
  });
  auto first = start(options_for(0, 2, port));
  EXPECT_FAILS(JoinError, "different token", take_part(options_for(1, 2, port)));
  take_part(options_for(1, 2, port));
  first.get();
}

// The tap makes each side's first message that of a later release.
TEST_P(Handshakes, OfAnotherWireVersionAreExplainedOnBothSides) {
  std::atomic<bool> armed = true;
  const Wiretap tap([&](Relay::From, std::size_t offset, std::string& bytes) {
    if (!armed || offset != 0) return;
    wire::Greeting greeting = greeting_in(bytes);
    auto hello = serde::from_thrift<wire::Hello>(std::as_bytes(std::span(greeting.hello)));
    hello.wire_version = 99;
    greeting.hello = serde::to_thrift(hello);
    bytes = frame_with(greeting);
  });
  const std::string words =
      fmt::format("the peer speaks wire version 99, and this agent {}", serde::kWireVersion);
  Log log;
  auto first = start(log.of(options(0), LogLevel::warning));
  EXPECT_FAILS(JoinError, words, take_part(options(1)));
  EXPECT_TRUE(log.gets(words));
  armed = false;
  take_part(options(1));
  first.get();
}

class ForgedRecord : public testing::Test {
 protected:
  Options options(int rank, std::shared_ptr<Store> store) {
    Options options = log_.of(options_for(rank, 2, Port()), LogLevel::warning);
    options.rendezvous_port = 0;
    options.network_interface = "lo";
    options.store = std::move(store);
    return options;
  }

  std::string published() const {
    EXPECT_TRUE(eventually([&] { return true_->get("").has_value(); }));
    return true_->get("").value();
  }

  // What rank 0 writes to, and what the others read.
  const std::shared_ptr<Store> true_ = std::make_shared<Noticeboard>();
  const std::shared_ptr<Store> forged_ = std::make_shared<Noticeboard>();
  Log log_;
};

TEST_F(ForgedRecord, LeadsIntoNoStrangersGroup) {
  for (const bool tls : {false, true}) {
    true_->set("", "");
    Options stranger = with_tls(options(0, true_), tls);
    stranger.token = "the stranger's";
    const Wiretap tap;
    auto first = start(stranger);
    const Options member = with_tls(options(1, true_), tls);
    EXPECT_FAILS(JoinError, "TENSORCALL_TOKEN", take_part(member));
    EXPECT_FALSE(tap.saw(member.token));
    stranger.rank = 1;
    take_part(stranger);
    first.get();
  }
}

// Without TLS, a forger in the middle could take the connection over once the handshake was done.
TEST_F(ForgedRecord, DoesNotPutTheForgerBetweenARankAndRankZero) {
  auto first = start(options(0, true_));
  std::string nonce;
  int port = 0;
  std::istringstream(published()) >> nonce >> port;
  const Socket listener = Socket::listen();
  forged_->set("", fmt::format("{} {} 127.0.0.1", nonce, listener.port()));
  auto second = start(options(1, forged_));
  const Relay relay(listener.accept(), Socket::dial(port));
  EXPECT_TRUE(log_.gets("passed its handshake on"));
  forged_->set("", published());
  second.get();
  first.get();
  const std::string answers = relay.sent_by(Relay::acceptor);
  EXPECT_EQ(greeting_in(answers.substr(size_of_frame(answers))).proof, "");
}

TEST(Squatter, OnAnEarlierRendezvousPortDoesNotGetBetweenARankAndRankZero) {
  // The test holds the whole sequence, so that no rank knocks on another program's port.
  std::list<Port> ports;
  while (ports.size() < 8) {
    ports.emplace_back(ports.empty() ? 0 : ports.back().number() + 101);
    if (ports.back().number() == 0) ports.clear();
  }
  Log log;
  const auto options = [&](int rank) {
    Options options = log.of(options_for(rank, 3, ports.front()), LogLevel::warning);
    options.rendezvous_port = 0;
    options.master_port = ports.front().number() - 101;
    return options;
  };
  const Socket listener = Socket::listen(ports.front().number());
  auto first = start(options(0));
  // Rank 0 looks for a rival before it listens, and after. It would dial again if these were closed.
  const std::array looks{listener.accept(), listener.accept()};
  Socket to_rank_zero = Socket::dial(ports.front().number() + 101);
  auto second = start(options(1));
  const Relay relay(listener.accept(), std::move(to_rank_zero));
  EXPECT_TRUE(log.gets("passed its handshake on"));
  take_part(options(2));
  second.get();
  first.get();
}

}  // namespace
}  // namespace tensorcall::test
