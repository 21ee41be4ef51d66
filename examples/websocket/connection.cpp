#include "connection.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <span>

#include <tensorcall/error.h>

namespace websocket {
namespace {

namespace tc = tensorcall;

// Memory that is read or filled from front to back.
class Ranges {
 public:
  bool empty() const noexcept { return ranges_.empty(); }

  void add(void* data, std::size_t size) {
    if (size != 0) ranges_.emplace_back(static_cast<char*>(data), size);
  }

  std::span<char> take(std::size_t most) {
    const std::span<char> taken = ranges_.front().first(std::min(most, ranges_.front().size()));
    ranges_.front() = ranges_.front().subspan(taken.size());
    if (ranges_.front().empty()) ranges_.pop_front();
    return taken;
  }

 private:
  std::deque<std::span<char>> ranges_;
};

struct Departure {
  explicit Departure(tc::Frame held)
      : frame(std::move(held)), table{frame.head.size(), frame.buffer_count()} {
    for (const auto& [buffer, continues] : frame.parts) {
      if (!continues) table.push_back(0);
      table.back() += buffer.size();
    }
    unsent.add(table.data(), std::span(table).size_bytes());
    unsent.add(frame.head.data(), frame.head.size());
    for (const tc::Frame::Part& part : frame.parts) unsent.add(part.buffer.data(), part.buffer.size());
  }

  std::string take(std::size_t most) {
    std::string bytes;
    while (!unsent.empty() && bytes.size() != most) {
      const std::span<char> range = unsent.take(most - bytes.size());
      bytes.append(range.data(), range.size());
    }
    return bytes;
  }

  tc::Frame frame;
  std::vector<std::uint64_t> table;
  Ranges unsent;
  // Stands in for the frame's memory after `detach`.
  std::string copy;
};

// Takes one frame in: its two counts, then its sizes, then its bytes.
class Arrival {
 public:
  Arrival() { room_.add(counts_.data(), sizeof counts_); }

  // Consumes what belongs to this frame, and returns whether that is whole.
  bool fill(std::string_view& bytes, const tc::Intake& intake) {
    while (true) {
      while (!room_.empty() && !bytes.empty()) {
        const std::span<char> range = room_.take(bytes.size());
        bytes.remove_prefix(bytes.copy(range.data(), range.size()));
      }
      if (!room_.empty()) return false;
      if (++stage_ == 3) return true;
      stage_ == 1 ? expect_sizes(intake) : expect_bytes(intake);
    }
  }

  tc::Frame frame;

 private:
  // The peer may be a stranger, so every size is checked before it is believed.
  void expect_sizes(const tc::Intake& intake) {
    intake.check(counts_[0], counts_[1], counts_[0]);
    sizes_.resize(counts_[1]);
    room_.add(sizes_.data(), std::span(sizes_).size_bytes());
  }

  void expect_bytes(const tc::Intake& intake) {
    std::uint64_t total = counts_[0];
    for (const std::uint64_t size : sizes_) total += std::min(size, UINT64_MAX - total);
    intake.check(counts_[0], counts_[1], total);
    frame.head.resize(counts_[0]);
    room_.add(frame.head.data(), counts_[0]);
    for (const std::uint64_t size : sizes_) {
      frame.parts.push_back({intake.allocate(size, tc::Device::cpu())});
      room_.add(frame.parts.back().buffer.data(), size);
    }
  }

  int stage_ = 0;
  std::array<std::uint64_t, 2> counts_{};
  std::vector<std::uint64_t> sizes_;
  Ranges room_;
};

// It copies frames into messages, as a client must anyway to mask them. So the socket's thread never reads a
// frame's memory, and there is nothing to halt.
class WebSocketConnection final : public tc::Connection {
 public:
  explicit WebSocketConnection(std::shared_ptr<Messages> messages) : messages_(std::move(messages)) {}

  ~WebSocketConnection() override {
    const std::lock_guard lock(messages_->mutex);
    messages_->is_closing = true;
    messages_->wake_connection = nullptr;
    wake_socket();
  }

  bool send(tc::Frame& frame, bool /*more*/) override {
    departures_.emplace_back(std::move(frame));
    write();
    if (!departures_.empty()) return false;
    frame = std::move(written_.back());
    written_.pop_back();
    return true;
  }

  bool flush(std::vector<tc::Frame>& finished) override {
    const bool has_written = write();
    for (tc::Frame& frame : std::exchange(written_, {})) finished.push_back(std::move(frame));
    return has_written;
  }

  Step receive(tc::Frame& frame, const tc::Intake& intake) override {
    if (unread_.empty() && !read()) return Step::idle;
    if (!arrival_) arrival_.emplace();
    if (!arrival_->fill(unread_, intake)) return Step::progress;
    frame = std::move(arrival_->frame);
    arrival_.reset();
    return Step::frame;
  }

  void detach(std::uint64_t ticket) override {
    for (Departure& each : departures_) {
      if (each.frame.ticket != ticket) continue;
      each.copy = each.take(SIZE_MAX);
      each.unsent.add(each.copy.data(), each.copy.size());
    }
  }

  Wakeup arm(const Waker& waker) override {
    const std::lock_guard lock(messages_->mutex);
    messages_->wake_connection = waker;
    const bool can_read = !unread_.empty() || !messages_->incoming.empty() || messages_->ending;
    const bool can_write = !written_.empty() || (!departures_.empty() && messages_->outgoing.has_room());
    return {.now = can_read || can_write};
  }

  Wakeup disarm() override {
    const std::lock_guard lock(messages_->mutex);
    messages_->wake_connection = nullptr;
    return {};
  }

  Traffic traffic() const override { return traffic_; }

 private:
  void wake_socket() const {
    if (messages_->wake_socket) messages_->wake_socket();
  }

  bool write() {
    const std::uint64_t before = traffic_.sent;
    const std::lock_guard lock(messages_->mutex);
    while (!departures_.empty() && messages_->outgoing.has_room()) {
      std::string message = departures_.front().take(kLargestMessage);
      traffic_.sent += message.size();
      messages_->outgoing.push(std::move(message));
      if (!departures_.front().unsent.empty()) continue;
      written_.push_back(std::move(departures_.front().frame));
      departures_.pop_front();
    }
    if (traffic_.sent != before) wake_socket();
    return traffic_.sent != before;
  }

  // What came before the socket ended is delivered first.
  bool read() {
    const std::lock_guard lock(messages_->mutex);
    if (messages_->incoming.empty()) {
      if (messages_->ending) throw tc::PeerLostError(*messages_->ending);
      return false;
    }
    if (!messages_->incoming.has_room()) wake_socket();
    unread_ = message_ = messages_->incoming.pop();
    traffic_.received += message_.size();
    return true;
  }

  const std::shared_ptr<Messages> messages_;
  std::list<Departure> departures_;
  std::vector<tc::Frame> written_;
  std::string message_;
  std::string_view unread_;
  std::optional<Arrival> arrival_;
  Traffic traffic_;
};

}  // namespace

std::unique_ptr<tensorcall::Connection> make_connection(std::shared_ptr<Messages> messages) {
  return std::make_unique<WebSocketConnection>(std::move(messages));
}

}  // namespace websocket
