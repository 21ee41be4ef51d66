// Joins TensorPipe to the conformance suite, and tests how its pipes are opened, closed and given up.
#include <netinet/in.h>
#include <sys/socket.h>

#include <future>
#include <thread>

#include <gmock/gmock.h>

#include "tests/transport/opened_transport.h"
#include "transport/tcp/tcp_transport.h"
#include "transport/tensorpipe/pipe_path.h"
#include "transport/tensorpipe/tensorpipe_transport.h"

namespace tensorcall::conformance {
namespace {

namespace pipes = transport::pipes;
namespace tp = tensorpipe;
using testing::HasSubstr;
using BackEndKind = pipes::BackEnd::Kind;

BackEndKind uv_with(int lanes, const std::string& name = "uv") {
  return {name, &tp::transport::uv::create, lanes};
}

class Piped {
 public:
  explicit Piped(const std::vector<BackEndKind>& kinds) {
    const auto means = std::make_shared<pipes::Means>();
    for (const BackEndKind& kind : kinds) means->back_ends.push_back(std::make_unique<pipes::BackEnd>(kind));
    means->log = [log = warnings_](LogLevel level, const std::string& line) {
      if (level == LogLevel::warning) *log += line + "\n";
    };
    transport = transport::make_tensorpipe_transport(std::make_shared<transport::TcpTransport>(loop_), means);
  }

  const std::string& warnings() const { return *warnings_; }

  std::shared_ptr<Transport> transport;

 private:
  core::EventLoop loop_;
  const std::shared_ptr<std::string> warnings_ = std::make_shared<std::string>();
};

std::string back_end_of(const End& end) { return dynamic_cast<pipes::PipePath&>(*end.connection).back_end(); }

void open_pipe(const Pair& pair) {
  pair.run([&] { return !back_end_of(*pair.a).empty() && !back_end_of(*pair.b).empty(); });
}

void expect_transfers(const Pair& pair) {
  const std::vector<Frame> frames = {frame_of(8), frame_of(8, {5 * kMiB, 3, 100 * kKiB})};
  EXPECT_TRUE(arrived(frames, pair.transfer(frames)));
}

std::shared_ptr<Transport> make_piped(const BackEndKind& kind) {
  const auto piped = std::make_shared<Piped>(std::vector{kind});
  return {piped, piped->transport.get()};
}

std::shared_ptr<Transport> make_unopened() { return make_piped(pipes::multiplexed_tcp()); }

Subject opened_with(const BackEndKind& kind, std::function<std::string()> obstacle = {}) {
  const auto open = [name = kind.name](const Pair& pair) {
    open_pipe(pair);
    EXPECT_EQ(back_end_of(*pair.a), name);
  };
  return {.make = [=] { return std::make_shared<OpenedTransport>(make_piped(kind), open); },
          .overtakes = true,
          .obstacle = std::move(obstacle)};
}

INSTANTIATE_TEST_SUITE_P(TensorPipe, Conformance,
                         testing::Values(Subject{
                             .make = make_unopened, .listen_host = "127.0.0.1", .overtakes = true}));
INSTANTIATE_TEST_SUITE_P(TensorPipeBasic, Conformance, testing::Values(opened_with(uv_with(0))));
INSTANTIATE_TEST_SUITE_P(TensorPipeThreeLanes, Conformance, testing::Values(opened_with(uv_with(3))));
// ./dev rdma has a device.
INSTANTIATE_TEST_SUITE_P(TensorPipeIbv, Conformance,
                         testing::Values(opened_with(pipes::infiniband(), pipes::why_no_infiniband)));

// Those of this process.
std::vector<std::uint16_t> listening_ports() {
  std::vector<std::uint16_t> ports;
  for (int descriptor = 3; descriptor != 1024; ++descriptor) {
    int is_listening = 0;
    socklen_t size = sizeof is_listening;
    core::SocketAddress address;
    if (::getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &size) == 0 && is_listening != 0 &&
        ::getsockname(descriptor, address.get(), &address.size) == 0)
      ports.push_back(ntohs(reinterpret_cast<sockaddr_in*>(address.get())->sin_port));
  }
  return ports;
}

TEST(TensorPipe, LargeBuffersAreItsTensorsAndAreNotCopied) {
  const Frame frame = frame_of(100, {kMiB, 5, 500 * kKiB});
  pipes::Packer packer(frame);
  const tp::Message message = packer.next({});
  EXPECT_TRUE(packer.done());
  ASSERT_EQ(message.tensors.size(), 2);
  EXPECT_EQ(message.tensors[0].buffer.unwrap<tp::CpuBuffer>().ptr, frame.parts[0].buffer.data());
  EXPECT_EQ(message.tensors[1].buffer.unwrap<tp::CpuBuffer>().ptr, frame.parts[2].buffer.data());
}

TEST(TensorPipe, RefusesMessagesThatDoNotFitTheirFrame) {
  const Frame frame = frame_of(8, {kMiB});
  const tp::Message message = pipes::Packer(frame).next({});
  const tp::Device host(tp::kCpuDeviceType, 0);
  const tp::Descriptor sound{message.metadata, {}, {{kMiB, host, host, message.tensors[0].metadata}}};
  EXPECT_TRUE(pipes::Unpacker().take(sound, {}).completes_frame);
  const std::vector<std::function<void(tp::Descriptor&)>> damages = {
      [](auto& each) { ++each.tensors[0].length; },
      [](auto& each) { each.tensors.push_back(each.tensors[0]); },
      [](auto& each) { each.tensors[0].sourceDevice.type = "cuda"; },
      [](auto& each) { each.payloads.push_back({8}); },
      [](auto& each) { each.metadata += 'x'; },
      [](auto& each) { each.metadata.pop_back(); },
      [](auto& each) { each.metadata[0] = 2; },
      [](auto& each) { each.metadata.back() = -1; }};
  for (const auto& damage : damages) {
    tp::Descriptor damaged = sound;
    damage(damaged);
    EXPECT_THROW(pipes::Unpacker().take(damaged, {}), SerializationError);
  }
}

TEST(TensorPipe, ListensOnlyWhileATrustedPeerOpensItsPipe) {
  const Piped piped({uv_with(2)});
  std::promise<std::unique_ptr<Connection>> accepted;
  auto listener = piped.transport->listen(
      {"127.0.0.1"}, [&](auto connection) { accepted.set_value(std::move(connection)); });
  End dialer(dial(*piped.transport, listener->endpoint()).connection);
  End acceptor(accepted.get_future().get());
  listener.reset();
  dialer.send(frame_of(8, {kMiB}));
  End::run({&dialer, &acceptor}, [&] { return !acceptor.received.empty(); });
  EXPECT_THAT(listening_ports(), testing::IsEmpty());

  acceptor.connection->on_trusted();
  acceptor.step();
  EXPECT_EQ(listening_ports().size(), 3);
  dialer.connection->on_trusted();
  End::run({&dialer, &acceptor}, [&] { return !back_end_of(dialer).empty(); });
  const auto deadline = core::after(std::chrono::seconds(30));
  while (!listening_ports().empty() && core::Clock::now() < deadline) std::this_thread::yield();
  EXPECT_THAT(listening_ports(), testing::IsEmpty());
}

TEST(TensorPipe, APipeWithTheWrongTicketDeliversNothing) {
  pipes::BackEnd back_end(uv_with(2));
  // Its first byte goes over the pipe's own connection, and its last over the second lane.
  for (const bool in_lane : {false, true}) {
    pipes::Pipe own(back_end, "127.0.0.1", {});
    pipes::Invitation forged = own.invitation();
    (in_lane ? forged.ticket.back() : forged.ticket.front()) = 'x';
    pipes::Pipe stranger(back_end, forged, {});
    stranger.write(pipes::Packer(frame_of(8)).next({}));
    while (!own.has_news()) std::this_thread::yield();
    const pipes::Pipe::News news = own.take_news();
    EXPECT_EQ(news.failure, "something other than the peer has connected");
    EXPECT_FALSE(news.is_proved || !news.arrivals.empty());
  }
}

TEST(TensorPipe, TakingMemoryBackLosesNoFrameEitherWayAndOpensANewPipe) {
  const Piped piped({uv_with(2)});
  const Pair pair(*piped.transport, *piped.transport, kLoopback);
  for (int round = 0; round != 20; ++round) {
    open_pipe(pair);
    std::vector<Frame> frames;
    for (int i = 0; i != 40; ++i) frames.push_back(frame_of(8, {i % 10 == 3 ? 3 * kMiB : 30 * kKiB}));
    std::uint64_t ticket = 0;
    for (const Frame& frame : frames) {
      pair.b->send(frame);
      const std::uint64_t own = pair.a->send(frame);
      if (&frame == &frames[3]) ticket = own;
    }
    pair.a->connection->detach(ticket);
    pair.run([&] {
      return pair.a->held() + pair.b->held() == 0 && pair.a->received.size() >= 40 &&
             pair.b->received.size() >= 40;
    });
    EXPECT_TRUE(arrived(frames, std::exchange(pair.a->received, {})));
    EXPECT_TRUE(arrived(frames, std::exchange(pair.b->received, {})));
  }
  EXPECT_EQ(piped.warnings(), "");
}

TEST(TensorPipe, PipesThatKeepEndingDoNotStartAFrameOverForEver) {
  const Piped piped({uv_with(2)});
  const Pair pair(*piped.transport, *piped.transport, kLoopback);
  const std::vector<Frame> bystander = {frame_of(8, {16 * kMiB, 16 * kMiB, 16 * kMiB, 16 * kMiB})};
  const Frame cancelled = frame_of(8, {kMiB});
  open_pipe(pair);
  pair.b->send(bystander.front());
  for (int round = 0; round != 30; ++round) {
    pair.a->connection->detach(pair.a->send(cancelled));
    open_pipe(pair);
  }
  pair.run([&] { return pair.b->held() == 0 && !pair.a->received.empty(); });
  EXPECT_TRUE(arrived(bystander, pair.a->received));
  EXPECT_LT(pair.b->connection->traffic().sent, 3 * 65 * kMiB);
}

TEST(TensorPipe, FallsBackFromABackEndThatEitherSideCannotUse) {
  BackEndKind broken = uv_with(0, "fast");
  broken.check = [] { throw Error("its port is down"); };
  const Piped sound({uv_with(0, "fast"), uv_with(1)});
  const Piped failing({broken, uv_with(1)});
  const Piped lacking({uv_with(1)});
  for (const auto& [dialer, acceptor] :
       {std::pair(&sound, &failing), {&failing, &sound}, {&lacking, &sound}}) {
    const Pair pair(*dialer->transport, *acceptor->transport, kLoopback);
    expect_transfers(pair);
    EXPECT_EQ(back_end_of(*pair.a), "uv");
  }
  EXPECT_THAT(
      failing.warnings(),
      HasSubstr("cannot use fast with a peer on this machine, and falls back to uv: its port is down"));
  EXPECT_THAT(sound.warnings(), HasSubstr("falls back to uv: on the other machine, its port is down"));
  EXPECT_THAT(sound.warnings(), HasSubstr("falls back to uv: the other machine does not have it"));
}

TEST(TensorPipe, GoesOnOverPlainTcpWhenItsLastBackEndFails) {
  std::shared_ptr<tp::transport::Context> loop;
  const Piped piped({{"uv", [&] { return loop = tp::transport::uv::create(); }}});
  const Pair pair(*piped.transport, *piped.transport, kLoopback);
  open_pipe(pair);
  loop->close();
  expect_transfers(pair);
  EXPECT_EQ(back_end_of(*pair.a), "");
  EXPECT_THAT(piped.warnings(), HasSubstr("falls back to plain TCP"));
}

TEST(TensorPipe, GivesUpAPipeThatNeverOpens) {
  const Piped piped({uv_with(1)});
  const Pair pair(*piped.transport, *piped.transport, kLoopback);
  pair.b->step();
  for (int second = 0; second != 20; ++second) pair.b->connection->trim();
  pair.b->step();
  expect_transfers(pair);
  EXPECT_THAT(piped.warnings(), HasSubstr("falls back to plain TCP: no connection came about in 20 s"));
}

}  // namespace
}  // namespace tensorcall::conformance
