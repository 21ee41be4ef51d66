// Moves messages between an open WebSocket and its queues. It runs on the transport's thread, and keeps
// itself alive until the WebSocket has ended.
#pragma once

#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core.hpp>
#include <boost/beast/websocket.hpp>
#include <chrono>
#include <memory>
#include <utility>

#include "connection.h"

namespace websocket {

namespace asio = boost::asio;
namespace beast = boost::beast;
using Stream = beast::websocket::stream<beast::tcp_stream, false>;

// How long a closed connection has to write what was sent on it.
inline constexpr std::chrono::seconds kLinger{2};

class Socket : public std::enable_shared_from_this<Socket> {
 public:
  explicit Socket(beast::tcp_stream tcp) : stream_(std::move(tcp)), life_(stream_.get_executor()) {
    stream_.binary(true);
    stream_.auto_fragment(false);
    stream_.write_buffer_bytes(64 << 10);
    stream_.read_message_max(kLargestMessage);
  }
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { report_end("the transport is gone"); }

  Stream& stream() noexcept { return stream_; }

  // After the WebSocket's handshake. From here on the agent's heartbeats watch over it.
  std::unique_ptr<tensorcall::Connection> start() {
    beast::error_code ignored;
    stream_.next_layer().socket().set_option(asio::ip::tcp::no_delay(true), ignored);
    stream_.next_layer().expires_never();
    messages_->wake_socket = [weak = weak_from_this(), executor = stream_.get_executor()] {
      asio::post(executor, [weak] {
        if (const auto self = weak.lock()) self->advance();
      });
    };
    live_until(asio::steady_timer::time_point::max());
    advance();
    return make_connection(messages_);
  }

 private:
  void live_until(asio::steady_timer::time_point time) {
    life_.expires_at(time);
    life_.async_wait([self = shared_from_this()](beast::error_code cancelled) {
      if (!cancelled) self->end("the peer took too long to close");
    });
  }

  void advance() {
    const std::lock_guard lock(messages_->mutex);
    if (messages_->ending) return;
    if (messages_->is_closing && !std::exchange(is_lingering_, true))
      live_until(std::chrono::steady_clock::now() + kLinger);
    if (!is_reading_ && messages_->incoming.has_room()) read();
    if (is_writing_) return;
    if (!messages_->outgoing.empty()) return write();
    if (!messages_->is_closing) return;
    is_writing_ = true;
    stream_.async_close({}, [self = shared_from_this()](beast::error_code) { self->end("closed"); });
  }

  void read() {
    is_reading_ = true;
    stream_.async_read(arriving_, [self = shared_from_this()](beast::error_code error, std::size_t /*size*/) {
      if (error) return self->end(error.message());
      self->is_reading_ = false;
      self->deliver(beast::buffers_to_string(self->arriving_.data()));
      self->arriving_.clear();
      self->advance();
    });
  }

  void deliver(std::string message) {
    const std::lock_guard lock(messages_->mutex);
    if (!messages_->is_closing) messages_->incoming.push(std::move(message));
    wake_connection();
  }

  // After a failure the socket is read on, since the peer's last messages may still be there.
  void write() {
    is_writing_ = true;
    if (!messages_->outgoing.has_room()) wake_connection();
    leaving_ = messages_->outgoing.pop();
    stream_.async_write(asio::buffer(leaving_),
                        [self = shared_from_this()](beast::error_code error, std::size_t /*size*/) {
                          self->is_writing_ = error.failed();
                          self->advance();
                        });
  }

  void end(const std::string& reason) {
    report_end("the WebSocket has ended: " + reason);
    stream_.next_layer().close();
    life_.cancel();
  }

  void report_end(const std::string& reason) {
    const std::lock_guard lock(messages_->mutex);
    if (!messages_->ending) messages_->ending = reason;
    messages_->wake_socket = nullptr;
    wake_connection();
  }

  void wake_connection() {
    if (messages_->wake_connection) std::exchange(messages_->wake_connection, nullptr)();
  }

  Stream stream_;
  asio::steady_timer life_;
  const std::shared_ptr<Messages> messages_ = std::make_shared<Messages>();
  beast::flat_buffer arriving_;
  std::string leaving_;
  bool is_reading_ = false;
  bool is_writing_ = false;
  bool is_lingering_ = false;
};

}  // namespace websocket
