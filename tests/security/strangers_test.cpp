// Connections that prove nothing: idle, dribbling or full of garbage.

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <filesystem>
#include <fstream>
#include <random>
#include <set>

#include <fmt/core.h>

#include "agents/auth/handshake_limiter.h"
#include "serde/control/control.h"
#include "tests/security/wire.h"
#include "transport/local_socket.h"
#include "transport/stream/byte_stream.h"

namespace tensorcall::test {
namespace {

namespace fs = std::filesystem;
using transport::ChunkHeader;

constexpr int kDescriptors = 96;

std::string bytes_of(const ChunkHeader& header) {
  return {reinterpret_cast<const char*>(&header), sizeof header};
}

// Sets the soft limit of a process, or with 0 of this one, and returns what it was.
rlim_t limit_descriptors(pid_t process, rlim_t most) {
  rlimit limit{};
  core::check(::prlimit(process, RLIMIT_NOFILE, nullptr, &limit), "prlimit");
  const rlim_t before = std::exchange(limit.rlim_cur, most);
  core::check(::prlimit(process, RLIMIT_NOFILE, &limit, nullptr), "prlimit");
  return before;
}

// What they lead to, such as "socket:[123]".
std::multiset<std::string> descriptors_of(pid_t process) {
  std::multiset<std::string> targets;
  std::error_code closed;
  for (const auto& entry : fs::directory_iterator(fmt::format("/proc/{}/fd", process), closed))
    targets.insert(fs::read_symlink(entry, closed));
  return targets;
}

// Empty until the process listens for shared memory.
std::string unix_socket_of(pid_t process) {
  const auto own = descriptors_of(process);
  std::ifstream table("/proc/net/unix");
  for (std::string line; std::getline(table, line);) {
    const std::size_t name = line.find(" @tensorcall-");
    if (name == std::string::npos) continue;
    const std::size_t inode = line.rfind(' ', name - 1) + 1;
    if (own.contains(fmt::format("socket:[{}]", line.substr(inode, name - inode))))
      return line.substr(name + 2);
  }
  return {};
}

// In clock ticks, which are 10 ms.
long processor_time_of(pid_t process) {
  std::ifstream stat(fmt::format("/proc/{}/stat", process));
  std::string field;
  for (int i = 0; i < 13; ++i) stat >> field;
  long user = 0;
  long system = 0;
  stat >> user >> system;
  return user + system;
}

// More connections than the process may have descriptors. Each that is dropped comes back at once, and every
// second one sends a byte of an endless greeting now and then.
class Crowd {
 public:
  explicit Crowd(std::function<core::Descriptor()> connect)
      : connect_(std::move(connect)), thread_([this](const std::stop_token& stop) {
          while (!stop.stop_requested()) {
            for (std::size_t i = 0; i < sockets_.size(); ++i) tend(sockets_[i], i % 2 == 0);
            std::this_thread::sleep_for(10ms);
          }
        }) {}

  bool is_being_dropped() const {
    return eventually([&] { return dropped_ >= kDescriptors / 2; });
  }

 private:
  void tend(core::Descriptor& socket, bool dribbles) {
    pollfd watch{socket.get(), POLLRDHUP};
    if (socket && ::poll(&watch, 1, 0) == 0) {
      if (dribbles) ::send(socket.get(), "x", 1, MSG_NOSIGNAL | MSG_DONTWAIT);
      return;
    }
    if (socket) ++dropped_;
    socket = connect_();
    const std::string header = bytes_of({.length = 4000});
    if (socket && dribbles) ::send(socket.get(), header.data(), header.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  }

  const std::function<core::Descriptor()> connect_;
  std::array<core::Descriptor, kDescriptors + 4> sockets_;
  std::atomic<int> dropped_ = 0;
  std::jthread thread_;
};

// Rank 0 in a process of its own, with few descriptors.
class Besieged : public testing::TestWithParam<bool> {
 protected:
  void start_rank_zero(int world_size) {
    Variables variables = variables_for(0, world_size, rendezvous_, "shm,tcp");
    variables["TENSORCALL_TLS"] = GetParam() ? "1" : "0";
    variables["TENSORCALL_PORT_RANGE"] = fmt::format("{0}-{0}", calls_.number());
    const rlim_t own = limit_descriptors(0, kDescriptors);
    first_.emplace(variables);
    limit_descriptors(0, own);
    Socket::dial(rendezvous_.number()).receive_frame();
  }

  Options options(int rank, int world_size, const char* transport = "tcp") const {
    return with_tls(options_for(rank, world_size, rendezvous_, transport), GetParam());
  }

  const Port rendezvous_;
  const Port calls_;
  std::optional<Process> first_;
};

INSTANTIATE_TEST_SUITE_P(, Besieged, testing::Bool(),
                         [](const auto& tls) { return tls.param ? "tls" : "plain"; });

TEST_P(Besieged, MembersJoinAndCallThroughACrowdOnEveryPort) {
  start_rank_zero(3);
  const pid_t id = first_->id();
  const Crowd at_rendezvous([&] { return Socket::try_dial(rendezvous_.number()).release(); });
  const Crowd at_tcp([&] { return Socket::try_dial(calls_.number()).release(); });
  std::optional<Crowd> at_shm(std::in_place,
                              [name = unix_socket_of(id)] { return transport::connect_local(name); });
  ASSERT_TRUE(at_rendezvous.is_being_dropped() && at_tcp.is_being_dropped() && at_shm->is_being_dropped());

  std::array agents{Agent(options(1, 3, "tcp")), Agent(options(2, 3, "shm"))};
  in_parallel(2, [&](int i) {
    agents[i].join();
    EXPECT_TRUE(has_pattern(agents[i].call<Tensor>(0, "echo", pattern(100'000)), 100'000));
    EXPECT_LT(descriptors_of(id).size(), kDescriptors / 2);
  });
  at_shm.reset();
  in_parallel(2, [&](int i) { agents[i].shutdown(kWaitLimit); });
  EXPECT_EQ(first_->wait(), 0);
}

TEST_P(Besieged, AListenerWithoutDescriptorsRestsAndThenGoesOn) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizers open a pipe to check an object's type, and report an error if they cannot";
#endif
  start_rank_zero(2);
  limit_descriptors(first_->id(), 3);
  const Socket waiting = Socket::dial(rendezvous_.number());
  const long before = processor_time_of(first_->id());
  pollfd watch{waiting.get(), POLLIN};
  EXPECT_EQ(::poll(&watch, 1, 400), 0);
  EXPECT_LT(processor_time_of(first_->id()) - before, 10);
  limit_descriptors(first_->id(), kDescriptors);
  EXPECT_NE(greeting_in(waiting.receive_frame()).hello, "");
  take_part(options(1, 2));
  EXPECT_EQ(first_->wait(), 0);
}

TEST_P(Besieged, AMemberThatIsDroppedInItsHandshakeDialsAgain) {
  std::atomic<int> to_spoil = 0;
  const Wiretap tap([&](Relay::From from, std::size_t offset, std::string& bytes) {
    if (from == Relay::dialer && offset == 0 && to_spoil > 0) --to_spoil, bytes = bytes_of({.reserved = 1});
  });
  // Only rank 1 can open the connection, so no dialling back hides a failure.
  Cluster group(2, "tcp", [](Options& own) { own.tls = GetParam(), own.dial_only = own.rank == 1; });
  to_spoil = 3;
  EXPECT_EQ(group[1].call<int>(0, "echo", 1), 1);
  EXPECT_EQ(to_spoil, 0);
  EXPECT_THAT(group[1].stats(0).refusals, testing::IsEmpty());
}

TEST_P(Besieged, GarbageHarmsNothingAndFillsNoLog) {
  Log log;
  Options own = log.of(options(0, 2));
  own.port_range = {calls_.number(), calls_.number()};
  auto first = start(own);
  std::mt19937 random(1);
  for (int round = 0; round < 150; ++round) {
    const Socket socket = Socket::dial(round % 2 == 0 ? rendezvous_.number() : calls_.number());
    wire::Greeting greeting = greeting_in(socket.receive_frame());
    auto hello = serde::from_thrift<wire::Hello>(std::as_bytes(std::span(greeting.hello)));
    std::string noise(9000, '\0');
    std::ranges::generate(noise, std::ref(random));
    // The last kind passes for a member of the group, until it has to prove that.
    hello.incarnation = 1;
    greeting.hello = serde::to_thrift(hello);
    const std::array<std::string, 5> kinds{"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", noise,
                                           bytes_of({.length = std::uint64_t{1} << 40}),
                                           bytes_of({.length = 200}) + noise, frame_with(greeting) + noise};
    socket.send(kinds.at(round % kinds.size()));
    EXPECT_LT(socket.receive_to_end().size(), 100);
  }
  EXPECT_TRUE(log.gets("not logged"));
  EXPECT_LE(std::ranges::count(log.text(), '\n'), 32);
  take_part(options(1, 2));
  first.get();
}

TEST(Stranger, GetsAFewKilobytesAndAFewSeconds) {
  const Port port;
  Log log;
  auto first = start(log.of(options_for(0, 2, port)));
  const Socket idle = Socket::dial(port.number());
  const Socket busy = Socket::dial(port.number());
  std::string no_frame;
  while (no_frame.size() < 9000) {
    no_frame +=
        bytes_of({.type = ChunkHeader::Type::open, .length = 1}) + bytes_of({ChunkHeader::Type::abort});
  }
  busy.send(no_frame);
  busy.receive_to_end();
  EXPECT_TRUE(log.gets("more than a handshake takes"));
  idle.receive_to_end();
  EXPECT_TRUE(log.gets("did not finish the handshake"));
  take_part(options_for(1, 2, port));
  first.get();
}

TEST(HandshakeLimiter, MakesRoomAtTheCostOfTheOldestInTheLargestCrowd) {
  struct PendingHandshake final : agents::HandshakeLimiter::PendingHandshake {
    void reject(const char* /*reason*/) override {}
    bool has_spoken() const noexcept override { return spoke; }

    bool spoke = false;
  };
  core::EventLoop loop;
  const auto limiter = std::make_shared<agents::HandshakeLimiter>(
      loop, std::make_shared<rpc::Poller>(), agents::HandshakeLimiter::Rules{kWaitLimit, kWaitLimit, 3});
  std::array<std::shared_ptr<PendingHandshake>, 7> handshakes;
  std::ranges::generate(handshakes, [] { return std::make_shared<PendingHandshake>(); });
  EXPECT_EQ(limiter->enter(handshakes[0], "member"), nullptr);
  EXPECT_EQ(limiter->enter(handshakes[1], "stranger"), nullptr);
  EXPECT_EQ(limiter->enter(handshakes[2], "stranger"), nullptr);
  EXPECT_EQ(limiter->enter(handshakes[3], "stranger"), handshakes[1]);
  handshakes[2].reset();
  EXPECT_EQ(limiter->enter(handshakes[4], "second member"), nullptr);
  EXPECT_EQ(limiter->enter(handshakes[5], "second member"), handshakes[4]);
  handshakes[0]->spoke = true;
  handshakes[3].reset();
  EXPECT_EQ(limiter->enter(handshakes[4], "member"), nullptr);
  EXPECT_EQ(limiter->enter(handshakes[6], "member"), handshakes[4]);
}

}  // namespace
}  // namespace tensorcall::test
