// The binary messages of one WebSocket, between the agent's threads and the one that runs the socket.
// Thread-safe.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

namespace websocket {

inline constexpr std::size_t kLargestMessage = 256 << 10;

// One direction.
class MessageQueue {
 public:
  bool empty() const noexcept { return messages_.empty(); }
  bool has_room() const noexcept { return bytes_ < 4 * kLargestMessage && messages_.size() < 1024; }

  void push(std::string message) {
    bytes_ += message.size();
    messages_.push_back(std::move(message));
  }

  std::string pop() {
    std::string message = std::move(messages_.front());
    messages_.pop_front();
    bytes_ -= message.size();
    return message;
  }

 private:
  std::deque<std::string> messages_;
  std::size_t bytes_ = 0;
};

struct Messages {
  // Guards all of these. Neither callback blocks, so both are called under it.
  std::mutex mutex;
  MessageQueue outgoing;
  MessageQueue incoming;
  // Set by the connection: write what is left, and close.
  bool is_closing = false;
  // Set by the socket: why it has ended.
  std::optional<std::string> ending;
  std::function<void()> wake_socket;
  std::function<void()> wake_connection;
};

}  // namespace websocket
