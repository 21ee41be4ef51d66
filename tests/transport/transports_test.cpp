// Joins each transport to the conformance suite, and tests what is particular to TCP and to calls to oneself.
#include <netinet/in.h>
#include <sys/socket.h>

#include <gmock/gmock.h>

#include "tests/transport/conformance.h"
#include "tests/transport/memory_transport.h"
#include "transport/part_copier.h"
#include "transport/self/self_connection.h"
#include "transport/shm/shm_transport.h"
#include "transport/tcp/tcp_transport.h"
#include "transport/tcp/tls_connection.h"

namespace tensorcall::conformance {
namespace {

using testing::HasSubstr;
using testing::Values;
using transport::ShmTransport;
using transport::TcpTransport;

template <class Kind>
std::shared_ptr<Transport> with_loop() {
  struct Both {
    core::EventLoop loop;
    Kind transport{loop};
  };
  const auto both = std::make_shared<Both>();
  return {both, &both->transport};
}

std::string without_ipv6() {
  const core::Descriptor socket(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_addr = in6addr_loopback};
  const bool bound = ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
  return bound ? "" : "this kernel has no IPv6 loopback address";
}

Subject tcp(const char* listen_host, const char* dial_host, std::function<std::string()> obstacle = {}) {
  return {with_loop<TcpTransport>, listen_host, dial_host, true, std::move(obstacle), true};
}

// An agent takes a TCP connection over to TLS within its own handshake. This does it for both ends at once.
class TlsTransport final : public Transport {
 public:
  std::string name() const override { return "tls"; }

  std::unique_ptr<Listener> listen(const Endpoint& /*where*/, OnAccept on_accept) override {
    auto listener = std::make_unique<Door>(std::move(on_accept));
    on_accept_ = listener->on_accept;
    return listener;
  }

  void connect(const Endpoint& /*where*/, OnConnect on_connect) override {
    const auto on_accept = on_accept_.lock();
    if (!on_accept) return on_connect(nullptr, "nothing listens");
    const Pair pair(*tcp_, *tcp_, tcp("127.0.0.1", "127.0.0.1"));
    secure(*pair.a, transport::TlsRole::client);
    const transport::TlsConnection& server = secure(*pair.b, transport::TlsRole::server);
    pair.run([&] { return server.is_established(); });
    (*on_accept)(std::move(pair.b->connection));
    on_connect(std::move(pair.a->connection), {});
  }

 private:
  struct Door final : Listener {
    explicit Door(OnAccept callback) : on_accept(std::make_shared<OnAccept>(std::move(callback))) {}
    Endpoint endpoint() const override { return {}; }

    const std::shared_ptr<OnAccept> on_accept;
  };

  const transport::TlsConnection& secure(End& end, transport::TlsRole role) const {
    auto& plain = dynamic_cast<transport::TcpConnection&>(*end.connection);
    end.connection = std::make_unique<transport::TlsConnection>(std::move(plain), key_, role);
    return dynamic_cast<transport::TlsConnection&>(*end.connection);
  }

  const std::shared_ptr<Transport> tcp_ = with_loop<TcpTransport>();
  const std::shared_ptr<transport::TlsKey> key_ = std::make_shared<transport::TlsKey>("secret");
  std::weak_ptr<OnAccept> on_accept_;
};

INSTANTIATE_TEST_SUITE_P(TcpIpv4, Conformance, Values(tcp("127.0.0.1", "127.0.0.1")));
INSTANTIATE_TEST_SUITE_P(TcpIpv6, Conformance, Values(tcp("::1", "::1", without_ipv6)));
INSTANTIATE_TEST_SUITE_P(Tls, Conformance,
                         Values(Subject{.make = [] { return std::make_shared<TlsTransport>(); },
                                        .overtakes = true,
                                        .places = true}));
INSTANTIATE_TEST_SUITE_P(Shm, Conformance,
                         Values(Subject{.make = with_loop<ShmTransport>, .overtakes = true}));
INSTANTIATE_TEST_SUITE_P(Memory, Conformance,
                         Values(Subject{[] { return std::make_shared<MemoryTransport>(); }}));

TEST(Tcp, SaysWhyItCannotListenOrConnect) {
  const auto transport = with_loop<TcpTransport>();
  EXPECT_THROW(transport->listen({"not an address"}, {}), UsageError);
  auto listener = transport->listen({"127.0.0.1"}, {});
  const Endpoint where = listener->endpoint();
  const std::string place = "127.0.0.1 port " + std::to_string(where.port);
  EXPECT_THAT([&] { transport->listen(where, {}); }, testing::ThrowsMessage<Error>(HasSubstr(place)));
  listener.reset();
  EXPECT_EQ(dial(*transport, where).refusal, "cannot connect to " + place + ": Connection refused");
}

TEST(Tcp, NeverOffersALoopbackAddressToOtherMachines) {
  const auto transport = with_loop<TcpTransport>();
  std::vector<Subject> subjects = {tcp("127.0.0.1", "127.0.0.1")};
  // The second is how a listener for both families sees an IPv4 connection.
  if (without_ipv6().empty())
    subjects.insert(subjects.end(), {tcp("::1", "::1"), tcp("::ffff:127.0.0.1", "127.0.0.1")});
  for (const Subject& subject : subjects) {
    const Pair pair(*transport, *transport, subject);
    EXPECT_EQ(pair.a->connection->local_host(), "");
    EXPECT_EQ(pair.b->connection->local_host(), "");
  }
}

TEST(Tcp, AListenerMayBeginAndEndWithinOneCallback) {
  core::EventLoop loop;
  TcpTransport transport(loop);
  loop.post_and_wait([&] { transport.listen({"127.0.0.1"}, {}); });
  const Pair pair(transport, transport, tcp("127.0.0.1", "127.0.0.1"));
}

TEST(SelfConnection, CopiesAndGathers) {
  core::BufferPool pool;
  End end(std::make_unique<transport::SelfConnection>(pool));
  std::vector<Frame> frames = {frame_of(0), frame_of(200, {0, 5, 100 * kKiB, 3})};
  frames[1].parts[2].continues = true;
  for (const Frame& frame : frames) end.send(frame);
  EXPECT_EQ(end.held(), 0);
  End::run({&end}, [&] { return end.received.size() == frames.size(); });
  EXPECT_TRUE(arrived(frames, end.received));
  EXPECT_EQ(end.connection->traffic().received, frames[1].size());
  EXPECT_FALSE(end.connection->arm({}).now);
}

TEST(SelfConnection, CopiesALargeFrameInStepsUnlessItIsCancelled) {
  core::BufferPool pool;
  End end(std::make_unique<transport::SelfConnection>(pool));
  const Frame large = frame_of(8, {3 * kMiB, 5, 2 * kMiB});
  const std::uint64_t cancelled = end.send(large);
  const std::uint64_t detached = end.send(large);
  end.send(large);
  EXPECT_EQ(end.held(), 3);
  EXPECT_TRUE(end.connection->cancel(cancelled, end.finished));
  int steps = 1;
  while (!end.connection->detach_some(detached)) ++steps;
  EXPECT_EQ(steps, 4);
  EXPECT_FALSE(end.connection->cancel(detached, end.finished));
  End::run({&end}, [&] { return end.held() == 0 && !end.connection->arm({}).now; });
  EXPECT_TRUE(arrived({large, large}, end.received));
}

TEST(PartCopier, CopiesWhatIsWantedInSteps) {
  const Frame original = frame_of(8, {3 * kMiB, 0, 5, 2 * kMiB});
  Frame frame = original;
  transport::PartCopier copier;
  int steps = 1;
  while (!copier.step(frame.parts, [](const Buffer& buffer) { return buffer.size() != 5; })) ++steps;
  EXPECT_EQ(steps, 5);
  for (const int i : {0, 2, 3}) {
    EXPECT_TRUE(std::ranges::equal(frame.parts[i].buffer.bytes(), original.parts[i].buffer.bytes()));
    EXPECT_EQ(frame.parts[i].buffer.data() == original.parts[i].buffer.data(), i == 2);
  }
}

TEST(SelfConnection, HandsAGiftOverOnce) {
  core::BufferPool pool;
  End end(std::make_unique<transport::SelfConnection>(pool));
  const Buffer gift = Buffer::copy_of(noise(1000).bytes());
  gift.storage()->offer();
  const Frame frame{.parts = {{gift}, {gift}}};
  end.send(frame);
  end.step();
  ASSERT_TRUE(arrived({frame}, end.received));
  EXPECT_EQ(end.received[0].parts[0].buffer.data(), gift.data());
  EXPECT_NE(end.received[0].parts[1].buffer.data(), gift.data());
}

}  // namespace
}  // namespace tensorcall::conformance
