#include "conformance.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <list>
#include <stdexcept>

namespace tensorcall::conformance {
namespace {

// Only a test that is failing waits this long.
constexpr std::chrono::milliseconds kWaitLimit{30'000};
constexpr int kReceivesPerStep = 16;

bool equal(const std::byte* a, const std::byte* b, std::size_t size) {
  return size == 0 || std::memcmp(a, b, size) == 0;
}

bool is_arrival_of(const Frame& sent, const Frame& got) {
  if (got.head.size() != sent.head.size() || got.parts.size() != sent.buffer_count() ||
      got.size() != sent.size() || !equal(got.head.data(), sent.head.data(), sent.head.size())) {
    return false;
  }
  const Frame::Part* next = got.parts.begin();
  std::span<const std::byte> rest;
  for (const Frame::Part& part : sent.parts) {
    if (!part.continues) {
      if (!rest.empty()) return false;
      rest = next++->buffer.bytes();
    }
    const std::size_t size = part.buffer.size();
    if (size > rest.size() || !equal(rest.data(), part.buffer.data(), size)) return false;
    rest = rest.subspan(size);
  }
  return true;
}

template <class T>
T await(std::future<T> future, const char* callback) {
  if (future.wait_for(kWaitLimit) != std::future_status::ready)
    throw std::runtime_error(std::string("the transport never called ") + callback);
  return future.get();
}

}  // namespace

Buffer noise(std::size_t size) {
  static const Buffer kBytes = [] {
    Buffer bytes = Buffer::allocate(17 * kMiB);
    auto* words = reinterpret_cast<std::uint64_t*>(bytes.data());
    std::uint64_t state = 1;
    for (std::size_t i = 0; i < 17 * kMiB / sizeof state; ++i) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      words[i] = state ^ (state >> 32);
    }
    return bytes;
  }();
  static std::atomic<std::size_t> calls = 0;
  // An odd step, so that sources come in every alignment.
  return Buffer::view(kBytes.slice(++calls * 4099 % kMiB, size).data(), size);
}

Frame frame_of(std::size_t head_size, const std::vector<std::size_t>& part_sizes) {
  Frame frame;
  frame.head.resize(head_size);
  std::memcpy(frame.head.data(), noise(head_size).data(), head_size);
  for (const std::size_t size : part_sizes) frame.parts.push_back({noise(size)});
  return frame;
}

testing::AssertionResult arrived(const std::vector<Frame>& sent, const std::vector<Frame>& received) {
  if (sent.size() != received.size())
    return testing::AssertionFailure() << received.size() << " frames arrived of " << sent.size();
  std::list<const Frame*> missing;
  for (const Frame& frame : sent) missing.push_back(&frame);
  for (const Frame& got : received) {
    const auto match = std::find_if(missing.begin(), missing.end(),
                                    [&](const Frame* each) { return is_arrival_of(*each, got); });
    if (match == missing.end()) {
      return testing::AssertionFailure() << "a frame of " << got.size() << " bytes and " << got.parts.size()
                                         << " parts is damaged, or arrived twice";
    }
    missing.erase(match);
    for (const auto& [buffer, continues] : got.parts) {
      if (continues) return testing::AssertionFailure() << "a received part has `continues` set";
      if (buffer.is_view()) return testing::AssertionFailure() << "a received buffer has no owner";
      if (reinterpret_cast<std::uintptr_t>(buffer.data()) % Buffer::kAlignment != 0)
        return testing::AssertionFailure() << "a received buffer is not aligned";
    }
  }
  return testing::AssertionSuccess();
}

End::End(std::unique_ptr<Connection> opened)
    : connection(std::move(opened)),
      bell_(new int(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)),
            [](const int* bell) {
              ::close(*bell);
              delete bell;
            }),
      waker_([bell = bell_] { ::eventfd_write(*bell, 1); }) {}

std::uint64_t End::send(Frame frame, bool more) {
  frame.ticket = ++last_ticket_;
  if (!connection->send(frame, more)) ++taken_;
  return last_ticket_;
}

bool End::step() {
  const std::size_t finished_before = finished.size();
  bool active = connection->flush(finished) || finished.size() != finished_before;
  for (int i = 0; i < kReceivesPerStep; ++i) {
    Frame frame;
    const Connection::Step step = connection->receive(frame, intake);
    if (step == Connection::Step::idle) break;
    active = true;
    if (step == Connection::Step::frame) received.push_back(std::move(frame));
  }
  return active;
}

void End::run(const std::vector<End*>& ends, const std::function<bool()>& done) {
  while (!done()) wait_and_step(ends);
}

// Steps only the ends that asked for it, so that every test also checks that no wake-up is lost.
void End::wait_and_step(const std::vector<End*>& ends) {
  std::vector<pollfd> watches;
  for (End* end : ends) {
    const Connection::Wakeup wakeup = end->connection->arm(end->waker_);
    if (wakeup.now) end->wake();
    if (end->descriptor_ < 0) end->descriptor_ = wakeup.descriptor;
    if (wakeup.descriptor >= 0 && wakeup.descriptor != end->descriptor_)
      throw std::runtime_error("the connection changed its descriptor");
    const auto events = static_cast<short>((wakeup.readable ? POLLIN : 0) | (wakeup.writable ? POLLOUT : 0));
    watches.push_back({*end->bell_, POLLIN, 0});
    watches.push_back({events != 0 ? wakeup.descriptor : -1, events, 0});
  }
  if (::poll(watches.data(), watches.size(), kWaitLimit.count()) == 0)
    throw std::runtime_error("the connection is not done, and no wake-up came");
  for (std::size_t i = 0; i < ends.size(); ++i) {
    const bool rung = watches[2 * i].revents != 0;
    const bool ready = watches[2 * i + 1].revents != 0;
    eventfd_t rings = 0;
    if (rung) ::eventfd_read(*ends[i]->bell_, &rings);
    if (ready) ends[i]->connection->on_ready();
    if (rung || ready) ends[i]->step();
  }
}

Dialled dial(Transport& transport, const Endpoint& where) {
  // A second callback finds the promise satisfied, and throws.
  const auto answer = std::make_shared<std::promise<Dialled>>();
  auto future = answer->get_future();
  transport.connect(where, [answer](std::unique_ptr<Connection> connection, std::string refusal) {
    answer->set_value({std::move(connection), std::move(refusal)});
  });
  return await(std::move(future), "on_connect");
}

Pair::Pair(Transport& dialer, Transport& acceptor, const Subject& subject) {
  const auto accepted = std::make_shared<std::promise<std::unique_ptr<Connection>>>();
  auto future = accepted->get_future();
  const auto listener = acceptor.listen(
      {subject.listen_host}, [accepted](auto connection) { accepted->set_value(std::move(connection)); });
  Endpoint where = listener->endpoint();
  if (!subject.dial_host.empty()) where.host = subject.dial_host;
  Dialled dialled = dial(dialer, where);
  if (!dialled.connection) throw std::runtime_error(dialled.refusal);
  a = std::make_unique<End>(std::move(dialled.connection));
  b = std::make_unique<End>(await(std::move(future), "on_accept"));
  a->connection->on_trusted();
  b->connection->on_trusted();
}

std::vector<Frame> Pair::transfer(const std::vector<Frame>& frames, bool more) const {
  for (const Frame& frame : frames) a->send(frame, more);
  run([&] { return b->received.size() >= frames.size() && a->held() == 0; });
  return std::exchange(b->received, {});
}

void Conformance::SetUp() {
  const std::string obstacle = GetParam().obstacle ? GetParam().obstacle() : "";
  if (!obstacle.empty()) GTEST_SKIP() << obstacle;
  transport = GetParam().make();
}

void Conformance::warm_up(const Pair& pair, const Frame& frame) {
  for (int i = 0; i < 2; ++i) ASSERT_TRUE(arrived({frame}, pair.transfer({frame})));
}

}  // namespace tensorcall::conformance
