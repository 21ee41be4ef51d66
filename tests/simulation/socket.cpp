#include "tests/simulation/socket.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <optional>

#include <tensorcall/error.h>

namespace tensorcall::simulation {

// A transport must let no later frame overtake these.
constexpr int kHandshakeFrames = 2;

class Socket::OpenSocket final : public Connection {
 public:
  explicit OpenSocket(Socket& socket) : socket_(socket) {
    if (socket.host.network.scenario.has_descriptors) socket.descriptor_ = ::eventfd(0, EFD_NONBLOCK);
  }

  ~OpenSocket() override {
    const kernel::NoPreemption alone;
    socket_.close();
    const std::list<Held> held = std::exchange(socket_.held_, {});
    const Waker waker = std::exchange(socket_.waker_, nullptr);
    if (socket_.descriptor_ >= 0) ::close(std::exchange(socket_.descriptor_, -1));
  }

  bool send(Frame& frame, bool /*more*/) override {
    const Use use(*this);
    const Scenario& scenario = socket_.host.network.scenario;
    traffic_.sent += frame.size();
    socket_.host.traffic.sent += frame.size();
    const bool holds = scenario.holds_frames && kernel::random().one_in(4);
    if (!holds && socket_.held_.empty() && socket_.has_room()) {
      socket_.transmit(frame);
      return true;
    }
    const Time until = socket_.host.network.arrival(socket_.host, socket_.host);
    socket_.held_.push_back({until, std::move(frame)});
    socket_.signal_at(until);
    return false;
  }

  bool flush(std::vector<Frame>& finished) override {
    const Use use(*this);
    const bool moves = socket_.can_flush();
    for (; socket_.can_flush(); socket_.held_.pop_front())
      socket_.transmit(finished.emplace_back(std::move(socket_.held_.front().frame)));
    return moves;
  }

  Step receive(Frame& frame, const Intake& intake) override {
    const Use use(*this);
    if (socket_.has_ended()) throw PeerLostError("the simulated connection has ended");
    if (!socket_.can_receive()) return Step::idle;
    const Packet packet = std::move(socket_.inbox_.extract(socket_.inbox_.begin()).mapped());
    if (!socket_.peer->held_.empty()) socket_.peer->signal_at(kernel::now());
    std::size_t size = 0;
    for (const Bytes& bytes : packet) size += bytes.size();
    intake.check(packet.front().size(), packet.size() - 1, size);
    frame.head.append(std::span(packet.front()));
    for (const Bytes& bytes : std::span(packet).subspan(1)) {
      frame.parts.push_back({intake.allocate(bytes.size(), Device::cpu())});
      std::ranges::copy(bytes, frame.parts.back().buffer.data());
    }
    traffic_.received += size;
    socket_.host.traffic.received += size;
    return Step::frame;
  }

  void detach(std::uint64_t ticket) override {
    const Use use(*this);
    for (Held& held : socket_.held_) {
      if (held.frame.ticket != ticket) continue;
      for (Frame::Part& part : held.frame.parts) part.buffer = Buffer::copy_of(part.buffer.bytes());
    }
  }

  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) override {
    const auto held = std::ranges::find(socket_.held_, ticket, [](Held& each) { return each.frame.ticket; });
    if (held == socket_.held_.end() || kernel::random().one_in(2))
      return Connection::cancel(ticket, finished);
    const Use use(*this);
    finished.push_back(std::move(held->frame));
    socket_.held_.erase(held);
    return true;
  }

  Wakeup arm(const Waker& waker) override {
    const Use use(*this);
    if (socket_.descriptor_ >= 0) return {.descriptor = socket_.descriptor_, .readable = true};
    if (socket_.has_work()) return {.now = true};
    socket_.waker_ = waker;
    return {};
  }

  Wakeup disarm() override {
    const Use use(*this);
    socket_.waker_ = nullptr;
    return {.descriptor = socket_.descriptor_};
  }

  Traffic traffic() const override { return traffic_; }

 private:
  // Lasts for one call of a method. Other threads may run at its start, and must not use the connection then.
  class Use {
   public:
    explicit Use(OpenSocket& connection) : connection_(connection) {
      if (std::exchange(connection.is_in_use_, true)) kernel::fail("overlap: two threads use one connection");
      kernel::preempt();
      alone_.emplace();
    }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() {
      Socket& socket = connection_.socket_;
      if (socket.descriptor_ >= 0) {
        socket.signal();
      } else if (socket.waker_ && socket.has_work()) {
        socket.signal_at(kernel::now());
      }
      connection_.is_in_use_ = false;
    }

   private:
    OpenSocket& connection_;
    std::optional<kernel::NoPreemption> alone_;
  };

  Socket& socket_;
  Traffic traffic_;
  bool is_in_use_ = false;
};

std::unique_ptr<Connection> Socket::open() { return std::make_unique<OpenSocket>(*this); }

void Socket::close() {
  if (std::exchange(is_closed_, true)) return;
  inbox_.clear();
  peer->ends_at_ = std::min(peer->ends_at_, host.network.arrival(host, peer->host));
  peer->signal_at(peer->ends_at_);
}

void Socket::reset() {
  inbox_.clear();
  is_closed_ = true;
  ends_at_ = std::min(ends_at_, host.network.arrival(host, host));
  signal_at(ends_at_);
}

void Socket::transmit(const Frame& frame) {
  if (peer->is_closed_) return;
  Packet packet = {Bytes(frame.head.begin(), frame.head.end())};
  for (const Frame::Part& part : frame.parts) {
    if (!part.continues) packet.emplace_back();
    packet.back().insert(packet.back().end(), part.buffer.bytes().begin(), part.buffer.bytes().end());
  }
  const Scenario& scenario = host.network.scenario;
  Time time = std::max(host.network.arrival(host, peer->host), earliest_arrival_);
  if (++frames_sent_ <= kHandshakeFrames || !scenario.has(Feature::reordering)) earliest_arrival_ = time;
  // Only requests and replies are that large.
  if (scenario.sabotage != Sabotage::none && frame.size() > 2000 && kernel::random().one_in(4)) {
    if (scenario.sabotage == Sabotage::drop) return;
    if (scenario.sabotage == Sabotage::delay) time += 20ms;
    if (scenario.sabotage == Sabotage::duplicate) peer->inbox_.emplace(time, packet);
    if (scenario.sabotage == Sabotage::corrupt) {
      Bytes& largest = *std::ranges::max_element(packet, {}, &Bytes::size);
      largest[largest.size() / 2] ^= std::byte{1};
    }
  }
  peer->inbox_.emplace(time, std::move(packet));
  peer->signal_at(time);
}

bool Socket::has_room() const { return peer->inbox_.size() < host.network.scenario.window; }
bool Socket::can_flush() const {
  return !held_.empty() && held_.front().until <= kernel::now() && has_room();
}
bool Socket::can_receive() const { return !inbox_.empty() && inbox_.begin()->first <= kernel::now(); }
bool Socket::has_ended() const { return inbox_.empty() && ends_at_ <= kernel::now(); }

void Socket::signal() {
  if (descriptor_ < 0) {
    if (waker_ && has_work()) std::exchange(waker_, nullptr)();
  } else if (has_work() != is_readable_) {
    is_readable_ = !is_readable_;
    eventfd_t count = 0;
    is_readable_ ? ::eventfd_write(descriptor_, 1) : ::eventfd_read(descriptor_, &count);
  }
}

void Socket::signal_at(Time time) {
  host.run_at(time, [this] { signal(); });
}

}  // namespace tensorcall::simulation
