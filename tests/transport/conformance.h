// The tests that every transport must pass, on public headers alone. To join, build the conformance*.cpp
// files into a GoogleTest program and add:
//
//   INSTANTIATE_TEST_SUITE_P(Mine, Conformance, testing::Values(Subject{.make = make_my_transport}));
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include <tensorcall/transport.h>

namespace tensorcall::conformance {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;

struct Subject {
  std::function<std::shared_ptr<Transport>()> make;
  std::string listen_host;
  // Empty means the host that the listener names.
  std::string dial_host;
  // Whether small frames overtake a large one.
  bool overtakes = false;
  // If set: why this machine cannot run the transport, or nothing if it can.
  std::function<std::string()> obstacle;
  // Whether it reads large frames into the memory from Intake::add_parts.
  bool places = false;
};

inline void PrintTo(const Subject& /*subject*/, std::ostream* out) { *out << "a transport"; }

// A view of up to 16 MiB of random bytes that differ from one call to the next, and live for ever.
Buffer noise(std::size_t size);
Frame frame_of(std::size_t head_size, const std::vector<std::size_t>& part_sizes = {});
// Whether each frame arrived once, whole and aligned, in whatever order.
testing::AssertionResult arrived(const std::vector<Frame>& sent, const std::vector<Frame>& received);

// Drives a connection as an agent does. One thread at a time may use it, but any may call `wake`.
class End {
 public:
  explicit End(std::unique_ptr<Connection> opened);

  // Sends a copy of the frame, which shares its buffers, and returns the ticket.
  std::uint64_t send(Frame frame, bool more = false);
  // Flushes and receives, for a bounded time. Returns whether anything happened.
  bool step();
  // Frames that the connection has not handed back.
  std::size_t held() const { return taken_ - finished.size(); }
  void wake() const { waker_(); }

  // Steps each end whenever it asks for that, until `done`. Throws if no wake-up comes.
  static void run(const std::vector<End*>& ends, const std::function<bool()>& done);

  std::unique_ptr<Connection> connection;
  Intake intake;
  std::vector<Frame> received;
  std::vector<Frame> finished;

 private:
  static void wait_and_step(const std::vector<End*>& ends);

  // An eventfd, shared with the copies of the waker.
  std::shared_ptr<int> bell_;
  Connection::Waker waker_;
  int descriptor_ = -1;
  std::uint64_t last_ticket_ = 0;
  std::size_t taken_ = 0;
};

struct Dialled {
  std::unique_ptr<Connection> connection;
  std::string refusal;
};

Dialled dial(Transport& transport, const Endpoint& where);

// Two ends of a new connection. `a` dialled.
struct Pair {
  Pair(Transport& dialer, Transport& acceptor, const Subject& subject = {});

  void run(const std::function<bool()>& done) const { End::run({a.get(), b.get()}, done); }
  // Sends from `a`, and returns what `b` got once `a` has all its frames back.
  std::vector<Frame> transfer(const std::vector<Frame>& frames, bool more = false) const;

  std::unique_ptr<End> a;
  std::unique_ptr<End> b;
};

class Conformance : public testing::TestWithParam<Subject> {
 protected:
  void SetUp() override;

  Pair connect() const { return {*transport, *transport, GetParam()}; }
  // A transport may move a size that it has seen before in another way, so tests run both cold and warm.
  static void warm_up(const Pair& pair, const Frame& frame);

  std::shared_ptr<Transport> transport;
};

}  // namespace tensorcall::conformance
