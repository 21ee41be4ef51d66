// Frames over a connected TCP socket.
#pragma once

#include <tensorcall/transport.h>

#include "transport/stream/frame_reader.h"
#include "transport/stream/frame_writer.h"
#include "transport/tcp/tcp_socket.h"

namespace tensorcall::transport {

class TcpConnection final : public Connection {
 public:
  // `socket` is non-blocking.
  explicit TcpConnection(core::Descriptor socket) : socket_(std::move(socket)) {}

  [[gnu::hot]] bool send(Frame& frame, bool more) override { return writer_.send(frame, more); }
  [[gnu::hot]] bool flush(std::vector<Frame>& finished) override { return writer_.flush(finished); }
  [[gnu::hot]] Step receive(Frame& frame, const Intake& intake) override {
    return reader_.receive(frame, intake);
  }
  void detach(std::uint64_t ticket) override { writer_.detach(ticket); }
  bool detach_some(std::uint64_t ticket) override { return writer_.detach_some(ticket); }
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) override {
    return writer_.cancel(ticket, finished);
  }
  [[gnu::hot]] Wakeup arm(const Waker& /*waker*/) override {
    return {.now = reader_.has_work(),
            .descriptor = socket_.descriptor(),
            .readable = true,
            .writable = !writer_.idle(),
            .is_drained = socket_.is_drained()};
  }
  [[gnu::hot]] Wakeup disarm() override { return {}; }
  [[gnu::hot]] void on_ready() override {
    socket_.on_ready();
    reader_.expect_bytes();
  }
  void trim() override {
    writer_.trim();
    socket_.trim();
  }
  Traffic traffic() const override { return {writer_.bytes_written(), reader_.bytes_read()}; }
  std::string local_host() const override { return socket_.local_host(); }
  std::string remote_host() const override { return socket_.remote_host(); }

 private:
  // It takes the socket over.
  friend class TlsConnection;

  TcpSocket socket_;
  FrameWriter writer_{socket_};
  FrameReader reader_{socket_};
};

}  // namespace tensorcall::transport
